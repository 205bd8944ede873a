"""Whether a learning rate that is too high is rescued, whether healthy runs are left alone, and what the checks cost.

python benchmarks/divergence.py pretrain FOLDER TEXT.jsonl     a tiny model that has something to lose
python benchmarks/divergence.py rates MODEL DATA
python benchmarks/divergence.py healthy MODEL DATA...
python benchmarks/divergence.py cost MODEL DATA
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from moro_core.config.resolve import resolve
from moro_core.config.settings import AUTOMATIC_LEARNING_RATES, Settings
from moro_core.config.sources import from_mapping
from moro_core.data.corpus import Corpus
from moro_core.data.survey import checked_survey
from moro_core.engine.checks import Checks
from moro_core.errors import BadInput
from moro_core.launch.job import Job
from moro_core.launch.session import run_job
from moro_core.model.language_data import tokenize
from moro_core.model.source import ModelSource
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.progress import Progress

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WARM_UP = {"sudden": 0.0, "ramped": 0.5}


def pretrain(options: argparse.Namespace) -> None:
    texts = [json.loads(line)["text"] for line in Path(options.data[0]).read_text().splitlines()]
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, 1024, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHATML
    )
    torch.manual_seed(0)
    shape = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, eos_token_id=1, **shape))
    stream, optimizer = torch.tensor(tokenizer.encode("<|im_end|>".join(texts))), torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=600)
    for starts in torch.randint(len(stream) - 128, (600, 16)):
        ids = torch.stack([stream[start : start + 128] for start in starts])
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(options.model)
    tokenizer.save_pretrained(options.model)
    print(f"{model.num_parameters():,} parameters, loss {loss.item():.2f}")


def settings_of(options: argparse.Namespace, changes: dict[str, Any]) -> Settings:
    usual = {"model.name": options.model, "dataset.source": options.data[0], "training.max_steps": options.steps}
    usual |= {"training.device": "cpu", "training.precision": "fp32", "training.gradient_accumulation_steps": 1}
    usual |= {"training.batch_size": 4}
    return resolve(from_mapping(usual | changes | dict(each.split("=", 1) for each in options.set), "the benchmark"))


def train(settings: Settings, folder: str) -> tuple[RunDirectory, list[events.Event]]:
    run, heard = RunDirectory(Path(folder)), []
    run_job(Job(settings.model_copy(deep=True), run), lambda event, _: heard.append(event))
    return run, heard


def count(heard: list[events.Event], kind: type) -> int:
    return sum(isinstance(event, kind) for event in heard)


def corpus_of(settings: Settings) -> Corpus:
    quiet = Progress(lambda _: None)
    return tokenize(
        checked_survey(settings.dataset, settings.training.objective, quiet), ModelSource(settings), settings, quiet
    )


def as_inputs(corpus: Corpus, index: int) -> dict[str, list[int]]:
    sample = corpus.sample(index)
    return {"input_ids": sample.ids.tolist(), "labels": np.where(sample.targets, sample.ids, -100).tolist()}


@torch.no_grad()
def held_out_loss(model: Any, corpus: Corpus) -> float:
    """By plain transformers, over all target tokens."""
    rows = [{name: torch.tensor([ids]) for name, ids in as_inputs(corpus, each).items()} for each in corpus.validation]
    losses = [model.eval()(**row).loss.item() for row in rows]
    return float(np.average(losses, weights=corpus.target_tokens[corpus.validation]))


def loaded(folder: Path | str) -> Any:
    is_adapter = Path(folder, "adapter_config.json").exists()
    kind = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32)


def with_a_plain_trainer(settings: Settings, corpus: Corpus, folder: str) -> float:
    """On the same rows in the same order."""
    training, model = settings.training, loaded(settings.model.name)
    if settings.adapter.type == "lora":
        transformers.set_seed(settings.project.seed)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    order, steps = corpus.order(training.batch_size), training.max_steps or 0
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=training.batch_size,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=round(training.warmup_ratio * steps),
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [as_inputs(corpus, row) for step in range(1, steps + 1) for row in order.at(step)]
    collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(settings.model.name))
    trainer = transformers.Trainer(model, arguments, collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return held_out_loss(model, corpus)


def one_rate(options: argparse.Namespace, case: tuple[str, str, int]) -> dict[str, Any]:
    adapter, onset, times = case
    changes = {
        "training.learning_rate": AUTOMATIC_LEARNING_RATES["sft"][adapter] * times,
        "training.warmup_ratio": WARM_UP[onset],
    }
    settings = settings_of(options, {"adapter.type": adapter, "dataset.validation_ratio": 0.1, **changes})
    corpus = corpus_of(settings)
    with tempfile.TemporaryDirectory() as folder:
        run, heard = train(settings, folder)
        cuts = [each.learning_rate for each in heard if isinstance(each, events.Heal) and each.learning_rate]
        return {
            "loss": held_out_loss(loaded(run.final), corpus) if run.final.is_dir() else float("nan"),
            "trainer": with_a_plain_trainer(settings, corpus, folder) if onset in options.trainer else float("nan"),
            "rollbacks": count(heard, events.Rollback),
            "steps": count(heard, events.Step),
            "rate": f"{cuts[-1]:g}" if cuts else "",
            "verdict": heard[-1].verdict,
        }


def rates(options: argparse.Namespace, pool: ProcessPoolExecutor) -> None:
    cases = list(product(options.adapters, options.onsets, [1, *options.times]))
    results = pool.map(partial(one_rate, options), cases)
    start = held_out_loss(loaded(options.model), corpus_of(settings_of(options, {"dataset.validation_ratio": 0.1})))
    print(f"The held-out loss starts at {start:.3f}.\n")
    print("| Adapter | Onset | Rate | Plain Trainer | moro | Gain kept | Cut to | Rollbacks | Steps | Verdict |")
    for (adapter, onset, times), result in zip(cases, results, strict=True):
        if times == 1:
            usual_gain = start - result["loss"]
        cells = [adapter, onset, f"{times}x", f"{result['trainer']:.2f}", f"{result['loss']:.2f}"]
        cells += [f"{(start - result['loss']) / usual_gain:.0%}", result["rate"]]
        print("|", " | ".join(map(str, [*cells, result["rollbacks"], result["steps"], result["verdict"]])), flush=True)


def write_noisy_labels(folder: str) -> list[str]:
    """Return a file of one-word answers of which a fifth are wrong, and one in which a tenth of the rows are noise."""
    chance, kinds = random.Random(0), {"fruit": ["plum", "pear", "fig"], "tool": ["saw", "drill", "file"]}
    labels, mixed = [], []
    for number in range(400):
        kind = chance.choice(list(kinds))
        row = {"prompt": f"Item {number} is a {chance.choice(kinds[kind])}. What kind of thing?", "completion": kind}
        labels.append(row | {"completion": chance.choice(list(kinds))} if chance.random() < 0.4 else row)
        noise = "".join(chance.choices("QXZJKVW0123456789", k=12))
        mixed.append(row | {"completion": noise if chance.random() < 0.1 else f"It is a kind of {kind}."})
    for name, rows in (("wrong_labels.jsonl", labels), ("hard_rows.jsonl", mixed)):
        Path(folder, name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [str(path) for path in sorted(Path(folder).glob("*.jsonl"))]


def one_healthy_run(options: argparse.Namespace, case: tuple[str, int, str]) -> str:
    data, batch, adapter = case
    changes = {"dataset.source": data, "adapter.type": adapter, "training.batch_size": batch}
    changes |= {"training.learning_rate": AUTOMATIC_LEARNING_RATES["sft"][adapter] * options.times[0]}
    changes |= {"training.max_steps": max(options.steps // batch, options.fewest_steps)}
    cells = f"| {Path(data).name} | {batch} | {adapter} |"
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        try:
            run, heard = train(settings_of(options, changes), one)
        except BadInput as refusal:
            return f"{cells} {refusal}"
        if not run.final.is_dir():
            return f"{cells} {heard[-1].message}"
        unhealed, _ = train(settings_of(options, changes | {"healing.enabled": False}), other)
        weights, plain = (load_file(next(each.final.glob("*.safetensors"))) for each in (run, unhealed))
    ready = next(event for event in heard if isinstance(event, events.Ready))
    is_same = all(torch.equal(weights[name], plain[name]) for name in plain)
    length = f"{count(heard, events.Step)} | {ready.total_steps / ready.steps_per_epoch:.1f}"
    return f"{cells} {length} | {count(heard, events.Rollback)} | {is_same} | {heard[-1].verdict} |"


def healthy(options: argparse.Namespace, pool: ProcessPoolExecutor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [*options.data, *write_noisy_labels(folder)]
        pairs = list(product(files, options.batches))
        if options.once:
            pairs = [(file, options.batches[place % len(options.batches)]) for place, file in enumerate(files)]
        cases = [(*pair, options.adapters[place % len(options.adapters)]) for place, pair in enumerate(pairs)]
        print("| Data | Batch | Adapter | Steps | Epochs | Rollbacks | Same as with healing off | Verdict |")
        for line in pool.map(partial(one_healthy_run, options), cases):
            print(line, flush=True)


def cost_at(options: argparse.Namespace, batch: int) -> str:
    """Every pass of a check goes through one method, which is timed."""
    spent, evaluate = [], Checks.evaluate

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = evaluate(*arguments)
        spent.append(time.perf_counter() - began)
        return result

    Checks.evaluate = timed
    sizes = {"training.batch_size": min(4, batch), "training.gradient_accumulation_steps": max(1, batch // 4)}
    with tempfile.TemporaryDirectory() as folder:
        _, heard = train(settings_of(options, sizes), folder)
    Checks.evaluate = evaluate
    steps = [event.seconds for event in heard if isinstance(event, events.Step)]
    share = f"{sum(spent) / sum(steps):.1%} of the {sum(steps):.0f} s in {len(steps)} steps"
    return f"Batch {batch}: {len(spent)} measurements took {sum(spent):.2f} s, {share}"


def cost(options: argparse.Namespace, pool: ProcessPoolExecutor) -> None:
    print(*pool.map(partial(cost_at, options), options.batches), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["pretrain", "rates", "healthy", "cost"])
    parser.add_argument("model")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--steps", type=int, default=100, help="for healthy runs: at a batch of 1, and fewer above")
    parser.add_argument("--fewest-steps", type=int, default=50, help="of a healthy run")
    parser.add_argument("--times", type=int, nargs="+", help="multiples of the automatic learning rate")
    parser.add_argument("--adapters", nargs="+", default=["lora", "none"])
    parser.add_argument("--onsets", nargs="+", default=list(WARM_UP))
    parser.add_argument("--trainer", nargs="*", default=list(WARM_UP), help="the onsets that a plain Trainer runs too")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--once", action="store_true", help="one healthy run for each file")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    options.times = options.times or ([10, 100, 1000, 10000] if options.what == "rates" else [1])
    transformers.logging.disable_progress_bar()
    if options.what == "pretrain":
        pretrain(options)
        return
    torch.set_num_threads(1)
    with ProcessPoolExecutor(options.jobs) as pool:
        {"rates": rates, "healthy": healthy, "cost": cost}[options.what](options, pool)


if __name__ == "__main__":
    main()
