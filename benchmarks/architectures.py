"""Every causal language model of the installed transformers, in a tiny form, against a plain loop.

    python benchmarks/architectures.py [MODEL_TYPE...] [--with-towers] [--set KEY=VALUE]...

moro trains a LoRA adapter for three steps. A plain loop starts from the same adapter, and takes one row at a time with
a cross-entropy of its own. A model matches if the losses agree, and if the exported adapter and the merged model,
loaded with plain peft and transformers, give the plain loop's logits. The exit code is 1 unless each model matches, is
refused by moro with a reason, or has no tiny form that transformers can build.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from tiny_architectures import tiny_model
from transformers.models.auto import modeling_auto

from moro_core.config.resolve import resolve
from moro_core.config.sources import Given, from_assignment, from_mapping
from moro_core.data.byte_tokens import ByteTokens
from moro_core.export import export_run
from moro_core.launch.job import Job
from moro_core.launch.session import run_job
from moro_core.run.directory import RunDirectory
from moro_core.run.progress import Progress
from moro_core.run.reader import recorded_state
from moro_core.text import first_line
from moro_core.trained.steps import choose_step

STEPS, LEARNING_RATE, TOLERANCE = 3, 2e-3, 2e-3
# They differ in length, and two begin alike, so that packing and shared prefixes are used where moro allows them.
TEXTS = ["A plum.", "Pears ripen off the tree.", *(f"{'Figs like a warm wall. ' * 4}{end}" for end in ("Yes.", "No!"))]
MATCHES, REFUSED, NOT_BUILT, WRONG = "matches", "refused", "no tiny form", "WRONG"


def compare(model_type: str, folder: Path, assigned: list[Given]) -> tuple[str, str]:
    """Return a model's outcome, and its reason."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=ByteTokens().backend_tokenizer, eos_token="<|end|>"
    )
    try:
        kind = type(model := tiny_model(model_type))
        model.save_pretrained(folder / "base")
        tokenizer.save_pretrained(folder / "base")
    except Exception as error:
        return NOT_BUILT, first_line(error)

    run = train(folder, assigned)
    if (finished := (state := recorded_state(run)).finished) and finished.exit_code:
        return REFUSED if finished.exit_code == 2 else WRONG, finished.message.replace(str(folder / "base"), "it")
    for name, step, merge in (("start", "0", False), ("merged", "last", True)):
        export_run(choose_step(run, step, []), folder / name, Progress(lambda _: None), merge=merge, has_new_base=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(run.final)
    rows = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in TEXTS]
    plain = peft.PeftModel.from_pretrained(kind.from_pretrained(folder / "base"), folder / "start", is_trainable=True)
    untrained, losses = logits_of(plain, rows[1]), plain_loop(plain, rows)
    if (apart := max(abs(ours - theirs) for ours, theirs in zip(state.curve.losses, losses, strict=True))) > TOLERANCE:
        return WRONG, f"the losses differ by {apart:.2g}"
    expected = logits_of(plain, rows[1])
    exports = {
        "adapter": peft.PeftModel.from_pretrained(kind.from_pretrained(folder / "base"), run.final),
        "merged model": kind.from_pretrained(folder / "merged"),
    }
    for name, exported in exports.items():
        share = float((logits_of(exported, rows[1]) - expected).norm() / (expected - untrained).norm())
        if not share < 0.05:
            return WRONG, f"the {name}'s logits are off by {share:.0%} of what training has changed"
    return MATCHES, ""


def train(folder: Path, assigned: list[Given]) -> RunDirectory:
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    settings = {
        "model.name": str(folder / "base"),
        "dataset.source": str(folder / "data.jsonl"),
        "training.device": "cpu",
        "training.max_steps": STEPS,
        "training.learning_rate": LEARNING_RATE,
        "training.lr_scheduler": "constant",
        "training.warmup_steps": 0,
    }
    run = RunDirectory(folder / "run")
    run_job(Job(resolve([*from_mapping(settings, "the benchmark"), *assigned]), run))
    return run


def plain_loop(model: Any, rows: list[list[int]]) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0), []
    for _ in range(STEPS):
        loss = torch.stack([loss_of(model.train(), row) for row in rows]).sum() / sum(len(row) - 1 for row in rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def loss_of(model: Any, row: list[int]) -> torch.Tensor:
    ids = torch.tensor([row])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="sum")


@torch.no_grad()
def logits_of(model: Any, row: list[int]) -> torch.Tensor:
    ids = torch.tensor([row])
    logits: torch.Tensor = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--with-towers", action="store_true", help="take the image-text-to-text models instead")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if options.with_towers:
        names = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    outcomes, assigned = Counter[str](), [item for each in options.set for item in from_assignment(each)]
    for model_type in options.model_types or names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome, reason = compare(model_type, Path(folder), assigned)
            except Exception as error:
                outcome, reason = WRONG, f"{type(error).__name__}: {first_line(error)}"
        outcomes[outcome] += 1
        print(f"{model_type:<28} {outcome}{reason and ': '}{reason.strip()[:200]}", flush=True)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    print(f"\ntransformers {transformers.__version__}, {outcomes.total()} architectures: {counts}")
    return 1 if outcomes[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
