"""One timed run of one trainer, in a process of its own. `speed.py` starts this, and reads the JSON that it prints.

Every trainer gets the same tokens, the same targets and the same rows in each step.
"""

import json
import resource
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from moro_core.heap import restart_with_a_tight_heap

EFFECTIVE_BATCH = 16


def settings_of(job: dict[str, Any], more: dict[str, Any]) -> Any:
    from moro_core.config.resolve import resolve
    from moro_core.config.sources import from_assignment, from_mapping

    given = {"dataset.validation_ratio": 0, "training.max_steps": job["steps"]} | job["settings"]
    assigned = (item for text in job["assignments"] for item in from_assignment(text))
    return resolve([*from_mapping(given, "benchmark"), *assigned, *from_mapping(more, "benchmark")])


def run_moro(job: dict[str, Any], options: dict[str, Any], folder: Path) -> dict[str, Any]:
    from moro_core.launch.job import Job
    from moro_core.launch.session import run_job
    from moro_core.run import events
    from moro_core.run.directory import RunDirectory

    seen: list[events.Event] = []
    run = RunDirectory(folder / "run")
    if run_job(Job(settings_of(job, options), run), lambda event, _: seen.append(event)):
        raise SystemExit(run.log.read_text())
    ready = next(event for event in seen if isinstance(event, events.Ready))
    steps = [event for event in seen if isinstance(event, events.Step)]
    return {
        "seconds": steps[-1].time - ready.time,
        "median_step": statistics.median(each.seconds for each in steps),
        "notices": [each.message for each in seen if isinstance(each, events.Notice) and "/" not in each.message],
        "tokens": sum(each.tokens for each in steps),
        "loss": steps[0].loss,
        "peak_mb": max(each.memory_mb for each in steps),  # moro resets the process's own mark at each step
        "heals": sum(isinstance(event, events.Heal) for event in seen),
        "ooms": sum(isinstance(event, events.Oom) for event in seen),
        "clamps": sum(isinstance(event, events.SampleTouched) for event in seen),
    }


def run_peer(job: dict[str, Any], options: dict[str, Any], folder: Path) -> dict[str, Any]:
    import peft
    import torch
    import transformers

    from moro_core.device.choice import DTYPES, choose_precision, device_here
    from moro_core.model.quantization import import_bitsandbytes, loading_config

    settings = settings_of(job, {})
    device = device_here(settings.training.device)
    precision = choose_precision(settings.training.precision, device)
    rows = rows_in_order(settings, by_length=options.pop("by_length", False))
    loading: dict[str, Any] = {"dtype": DTYPES[precision], "device_map": {"": device}}
    if settings.model.quantization != "none":
        import_bitsandbytes()
        loading["quantization_config"] = loading_config(settings.model.quantization, DTYPES[precision])
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model.name, **loading)
    adapter = settings.adapter
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=adapter.r, lora_alpha=adapter.alpha, target_modules="all-linear")
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model.name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if device.type == "cuda":
                torch.cuda.synchronize()
            marks.append(time.time())

        on_step_end = on_train_begin

    is_trl, batch = options.pop("trl", False), options.pop("batch")
    arguments = {
        "output_dir": str(folder),
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": EFFECTIVE_BATCH // batch,
        "learning_rate": settings.learning_rate,
        "num_train_epochs": 1,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": device.type == "cpu",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    } | options
    shared = {"train_dataset": rows, "callbacks": [Clock()]}
    if settings.training.objective == "dpo":
        import datasets
        import trl

        class GivenTokens(trl.DPOTrainer):
            def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
                return dataset

        shared["train_dataset"] = datasets.Dataset.from_list(rows)
        config = trl.DPOConfig(max_length=None, beta=settings.training.beta, **arguments)
        began = time.time()
        trainer = GivenTokens(model, args=config, processing_class=tokenizer, peft_config=lora, **shared)
        if config.precompute_ref_log_probs:  # which it has just done
            marks.append(began)
    elif is_trl:
        import datasets
        import trl

        shared["train_dataset"] = datasets.Dataset.from_list(rows)
        config = trl.SFTConfig(max_length=None, **arguments)  # its default would cut the long rows
        trainer = trl.SFTTrainer(model, config, processing_class=tokenizer, peft_config=lora, **shared)
    else:
        model.config.use_cache = False
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(
            peft.get_peft_model(model, lora), transformers.TrainingArguments(**arguments), collator, **shared
        )
    trainer.train()
    tokens = sum(
        len(row.get("input_ids") or 2 * row["prompt_ids"] + row["chosen_ids"] + row["rejected_ids"]) for row in rows
    )
    return {
        "seconds": marks[-1] - marks[0],
        "median_step": statistics.median(end - start for start, end in pairwise(marks)),
        "tokens": tokens,
        "loss": trainer.state.log_history[0]["loss"],
    }


def rows_in_order(settings: Any, *, by_length: bool, batch: int = EFFECTIVE_BATCH) -> list[dict[str, list[int]]]:
    """As moro takes them. `by_length` sorts each step's rows, which spares a peer most of its padding."""
    import numpy as np

    from moro_core.data.survey import checked_survey
    from moro_core.model.language_data import longest_row, tokenize
    from moro_core.model.source import ModelSource
    from moro_core.run.progress import Progress

    source, unheard = ModelSource(settings), Progress(lambda _: None)
    corpus = tokenize(checked_survey(settings.dataset, settings.training.objective, unheard), source, settings, unheard)
    order, samples = corpus.order(batch), []
    for step in range(1, settings.training.max_steps + 1):
        samples += sorted(map(corpus.sample, order.at(step)), key=lambda sample: -len(sample) * by_length)
    if max(map(len, samples)) > (longest_row(settings, source) or np.inf):
        raise SystemExit("A row is longer than the model's context, and the trainers would not treat it alike.")
    if settings.training.objective == "dpo":
        return [as_a_pair(each, corpus.store.rejected(each.index)) for each in samples]
    return [
        {"input_ids": each.ids.tolist(), "labels": np.where(each.targets, each.ids, -100).tolist()} for each in samples
    ]


def as_a_pair(chosen: Any, rejected: Any) -> dict[str, list[int]]:
    start = chosen.targets.argmax()
    parts = {"prompt_ids": chosen.ids[:start], "chosen_ids": chosen.ids[start:], "rejected_ids": rejected.ids[start:]}
    return {name: ids.tolist() for name, ids in parts.items()}


def main() -> None:
    job, (trainer, options) = json.loads(sys.argv[1]), json.loads(sys.argv[2])
    is_tuned = options.pop("as_moro_is_tuned", False)
    if trainer == "moro" or is_tuned:
        restart_with_a_tight_heap()  # as the moro command does
    if is_tuned:
        from moro_core.device.cuda import tune_for_changing_shapes

        tune_for_changing_shapes()
    with tempfile.TemporaryDirectory() as folder:
        result = (run_moro if trainer == "moro" else run_peer)(job, options, Path(folder))
    import torch

    on_a_gpu = torch.cuda.is_initialized() and torch.cuda.max_memory_reserved()
    peak_mb = on_a_gpu / 2**20 if on_a_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"peak_mb": peak_mb} | result))


if __name__ == "__main__":
    main()
