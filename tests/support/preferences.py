"""Preference data that a tiny model can learn, and TRL's own trainers on the very tokens and order of a run."""

from types import SimpleNamespace

import peft
import pytest
import transformers

from tests.support.models import byte_tokenizer
from tests.support.reading import Reading
from tests.support.workshop import text_of


def pairs(count, length=12):
    return [
        {
            "prompt": text_of(length + row % 5, row),
            "chosen": "fig " + text_of(length + row % 3, -row),
            "rejected": "lime " + text_of(length + row % 7, 1000 + row),
        }
        for row in range(count)
    ]


def thumbs(count, length=12):
    return [
        {"prompt": each["prompt"], "completion": each["rejected" if row % 2 else "chosen"], "label": not row % 2}
        for row, each in enumerate(pairs(count, length))
    ]


ROWS = {"dpo": pairs, "kto": thumbs}


def trained_by_trl(shop, run):
    """Return the losses, the logs and the weights that TRL gets with a run's settings, one batch a step."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    settings, steps, objective = run.state.settings, run.state.step, run.state.objective
    batch = settings["training.batch_size"] * settings["training.gradient_accumulation_steps"]
    corpus, rows = Reading(settings["dataset.source"], objective=objective).corpus, []
    for step in range(1, steps + 1):
        samples = corpus.order(batch).at(step)
        for sample, before in zip(samples, samples[-1:] + samples[:-1], strict=True):
            own = corpus.sample(sample)
            row = {"prompt_ids": own.ids[~own.targets].tolist()}
            if objective == "dpo":
                row |= {"chosen_ids": _answer(own), "rejected_ids": _answer(corpus.store.rejected(sample))}
            else:
                row |= {"completion_ids": _answer(own), "KL_completion_ids": _answer(corpus.sample(before))}
                row["label"] = corpus.store.is_desirable(sample)
            rows.append(row)

    class GivenTokens(trl.DPOTrainer if objective == "dpo" else trl.KTOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    arguments = (trl.DPOConfig if objective == "dpo" else trl.KTOConfig)(
        str(shop.folder / "trl"), max_steps=steps, per_device_train_batch_size=batch, beta=settings["training.beta"],
        learning_rate=settings["training.learning_rate"], lr_scheduler_type="constant", logging_steps=1, bf16=False,
        use_cpu=True, train_sampling_strategy="sequential", save_strategy="no", disable_tqdm=True, max_length=None,
        gradient_checkpointing=False,
    )  # fmt: skip
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(settings["model.name"]) for _ in range(2))
    if start := settings["adapter.start_from"]:
        model = peft.PeftModel.from_pretrained(model, start, is_trainable=True)
        reference = peft.PeftModel.from_pretrained(reference, start).merge_and_unload()
    data = datasets.Dataset.from_list(rows)
    trainer = GivenTokens(model, reference, arguments, train_dataset=data, processing_class=byte_tokenizer())
    trainer.train()
    logs = trainer.state.log_history[:steps]
    weights = peft.get_peft_model_state_dict(model) if start else model.state_dict()
    return SimpleNamespace(losses=[each["loss"] for each in logs], logs=logs, weights=weights)


def _answer(sample):
    return sample.ids[sample.targets].tolist()
