"""A model card that tells what the run's record and ledger tell. It holds no path and no text of the data."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from moro_core.config.settings import AUTOMATIC_LEARNING_RATES, HUB_PREFIXES
from moro_core.files import write_atomically
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.evaluations import COLUMNS, Evaluation, evaluations_of
from moro_core.run.state import LEVEL_NAMES, RunState
from moro_core.run.verdict import judge
from moro_core.text import counted, printable

_ENTRIES_LISTED = 50
_SETTINGS_LISTED = (
    "project.seed",
    "model.revision",
    "model.quantization",
    "model.chat_template",
    "model.special_tokens",
    "dataset.max_seq_length",
    "dataset.max_samples",
    "dataset.weights",
    "dataset.train_on_prompt",
    "adapter.type",
    "adapter.start_from",
    "adapter.r",
    "adapter.alpha",
    "adapter.dropout",
    "adapter.target_modules",
    "adapter.bias",
    "adapter.modules_to_save",
    "adapter.use_dora",
    "adapter.use_rslora",
    "training.objective",
    "training.beta",
    "training.batch_size",
    "training.gradient_accumulation_steps",
    "training.learning_rate",
    "training.lr_scheduler",
    "training.warmup_ratio",
    "training.warmup_steps",
    "training.weight_decay",
    "training.optimizer",
)
_MODEL = """\
from transformers import {loader}

folder = "path/to/this/folder"
model = {loader}.from_pretrained(folder)
"""
_ADAPTER = """\
from peft import AutoPeftModelForCausalLM
from transformers import GenerationConfig

folder = "path/to/this/folder"
model = AutoPeftModelForCausalLM.from_pretrained(folder)
"""
_ADAPTER_WITH_A_TOWER = """\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

folder = "path/to/this/folder"
base = AutoModelForImageTextToText.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path)
if (tokens := len(AutoTokenizer.from_pretrained(folder))) > len(base.get_input_embeddings().weight):
    base.resize_token_embeddings(tokens)
model = PeftModel.from_pretrained(base, folder)
"""
_STOP_TOKENS = "model.get_base_model().generation_config = GenerationConfig.from_pretrained(folder)  # stop tokens\n"
_FATES = {"skip": "Skipped", "truncate": "Cut", "window": "Trained in windows"}


def write_card(
    folder: Path, run: RunDirectory, state: RunState, step: int, *, is_over: bool, merged: bool = False
) -> None:
    """Write the card for the weights of `step`. A run that `is_over` has trained to its end, or given up."""
    is_adapter = state.settings["adapter.type"] == "lora" and not merged
    opening = [*_heading(state, is_adapter), *_standing(state, step, is_over)]
    use, evaluation = _use(folder, state, is_adapter), _evaluation(evaluations_of(run, state, step))
    sections = (opening, use, evaluation, _training(state, step), _data(state, step), _healing(state))
    text = "\n\n".join(filter(None, map("\n".join, sections)))
    (folder / "README.md").write_text(f"{printable(text)}\n", encoding="utf-8")


def add_to_the_card(folder: Path, evaluations: Sequence[Evaluation]) -> None:
    """Put the figures of `moro eval` into a card, in place of any earlier ones. The rest stays, edited or not."""
    if not evaluations:
        return
    card, section = folder / "README.md", printable("\n".join(_evaluation(evaluations))).encode()
    text = re.sub(rb"^## Evaluation\r?\n.*?(?=^## |\Z)", b"", card.read_bytes(), flags=re.MULTILINE | re.DOTALL)
    before, heading, after = text.partition(b"\n## Training")
    write_atomically(card, before + b"\n" + section + b"\n" + heading + after)


def _heading(state: RunState, is_adapter: bool) -> Iterator[str]:
    base, sources = state.settings["model.name"], state.settings["dataset.source"]
    is_local = PurePath(base).is_absolute()
    on_the_hub = [re.sub(r"^hf:(//datasets/)?|@.*", "", each) for each in sources if each.startswith(HUB_PREFIXES)]
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": None if is_local else base,
        "datasets": on_the_hub,
        "tags": ["moro"],
    }
    yield from ("---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value), "---", "")
    yield from (f"# {_literal(state.settings['project.name'])}", "")
    kind = "A LoRA adapter for" if is_adapter else "A fine-tune of"
    version = state.started.version if state.started else ""
    yield f"{kind} {_literal(PurePath(base).name if is_local else base)}, trained with moro {version}."
    if state.settings["adapter.type"] == "lora" and not is_adapter:
        note = "" if state.settings["model.quantization"] == "none" else ", which are not quantized"
        yield f"Its LoRA adapter is merged into the weights{note}."


def _standing(state: RunState, step: int, is_over: bool) -> Iterator[str]:
    weights = f"the weights of step {step:,} of {state.total_steps:,}"
    if not is_over:
        if step < state.total_steps:
            yield f"**The run is unfinished:** these are {weights}."
        return
    verdict = judge(state)
    if verdict.name == "worse" and step in state.certified:
        yield from ("", f"**The run's verdict: worse.** These are {weights}, from before the damage.")
        return
    yield from ("", f"**The run's verdict: {verdict.name}.** {verdict.explanation}")
    yield f"This folder holds {weights}."


def _use(folder: Path, state: RunState, is_adapter: bool) -> Iterator[str]:
    """Yield the code that loads the folder as it was trained, and stops where the model has learned to."""
    config = json.loads((folder / ("adapter_config.json" if is_adapter else "config.json")).read_bytes())
    with_tower = (config.get("auto_mapping") or {}).get("base_model_class") if is_adapter else "vision_config" in config
    if is_adapter:
        code = _ADAPTER_WITH_A_TOWER if with_tower else _ADAPTER
    else:
        code = _MODEL.format(loader="AutoModelForImageTextToText" if with_tower else "AutoModelForCausalLM")
    if is_adapter and (folder / "generation_config.json").is_file():
        code += _STOP_TOKENS
    yield f"```python\n{code}```"
    if state.settings.get("dataset.system_prompt"):
        yield "\nIt was trained with a system prompt, the run's `dataset.system_prompt`. Give it the same one."


def _evaluation(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    if evaluations:
        yield from ("## Evaluation", "", "By `moro eval`, with 95% intervals from a paired bootstrap.")
    for each in evaluations:
        rows = f"{counted(each.rows, 'row')} of {_literal(PurePath(each.data).name)}" if each.data else ""
        seen = f", of which {len(each.trained_on):,} were trained on" if each.trained_on else ""
        general = f" The general losses are on {_literal(PurePath(each.general).name)}." if each.general else ""
        answers = f"with greedy answers of up to {counted(each.max_new_tokens, 'token')}"
        yield from ("", f"On {rows or counted(each.rows, 'held-out row')}{seen}, {answers}.{general}", "")
        yield from (f"| {' | '.join(cells)} |" for cells in (COLUMNS, ["---"] * len(COLUMNS), *each.table()))


def _training(state: RunState, step: int) -> Iterator[str]:
    facts: dict[str, object] = {"Steps": f"{step:,}"}
    if ready := state.ready:
        facts["Epochs"] = f"{step / ready.steps_per_epoch:.3g}"
        facts["Samples"] = f"{ready.samples:,}, and {ready.validation_samples:,} held out for validation"
        facts["Trained parameters"] = f"{ready.trainable_parameters:,}"
        facts["Precision"] = ready.precision
    if (loss := dict(zip(state.curve.steps, state.curve.losses, strict=True)).get(step)) is not None:
        facts["Loss of the last step"] = f"{loss:.4f}"
    if validations := [each for each in state.validations if each.step <= step and each.loss is not None]:
        facts["Validation loss"] = f"{validations[-1].loss:.4f} at step {validations[-1].step:,}"
    for key in _SETTINGS_LISTED:
        is_moot = key.startswith("adapter.") and key != "adapter.type" and state.settings["adapter.type"] != "lora"
        is_moot |= key == "training.warmup_ratio" and state.settings.get("training.warmup_steps") is not None
        is_moot |= key in ("training.objective", "training.beta") and state.objective == "sft"
        if not is_moot and (value := state.settings.get(key)) not in (None, []) and value is not False:
            if key in ("model.chat_template", "adapter.start_from") and PurePath(value).is_absolute():
                value = PurePath(value).name
            if (key, value) == ("training.learning_rate", "auto"):
                value = AUTOMATIC_LEARNING_RATES[state.objective][state.settings["adapter.type"]]
            note = " (changed during the run)" if key in state.steered else ""
            facts[f"`{key}`"] = _literal(value) + note
    yield from ("## Training", "", "| | |", "|---|---|", *(f"| {name} | {fact} |" for name, fact in facts.items()))


def _data(state: RunState, step: int) -> Iterator[str]:
    yield from ("## Data", "", "| File | SHA-256 |", "|---|---|")
    if state.ready:
        for file, checksum in state.ready.fingerprints.items():
            yield f"| {_literal(PurePath(file).name)} | `{checksum}` |"
    loss = state.data_loss.up_to(step)
    yield f"\nThe ledger: {loss.summary()}."
    entries = list({(entry.place, entry.action): entry for entry in loss.entries}.values())
    if entries:
        yield from ("", "| File | Line | Step | What happened | Tokens dropped |", "|---|---|---|---|---|")
        yield from map(_ledger_row, entries[:_ENTRIES_LISTED])
    if len(entries) > _ENTRIES_LISTED:
        yield f"\nThe run's `lineage.jsonl` has the other {len(entries) - _ENTRIES_LISTED:,}."


def _ledger_row(entry: events.SampleTouched) -> str:
    """Return a ledger entry for the model card, without its reason, which may quote the data."""
    place = entry.line if entry.row in (None, entry.line) else f"{entry.line} (row {entry.row})"
    cells = _literal(PurePath(entry.file).name), place, entry.step or "", _FATES[entry.action], entry.tokens_dropped
    return f"| {' | '.join(map(str, cells))} |"


def _healing(state: RunState) -> Iterator[str]:
    yield from ("## Healing", "")
    used = {f"Level {level}, {name}": state.remedies[level] for level, name in LEVEL_NAMES.items()}
    yield from (f"- {name}: {counted(times, 'time')}" for name, times in used.items() if times)
    if state.lr_scale != 1:
        yield f"- Rollbacks multiplied the learning rate by {state.lr_scale:.3g}."
    if drills := sum(incident.injected for incident in state.story.incidents):
        yield f"- Fire drills among the faults: {drills:,}."
    if not any(used.values()):
        yield "None was needed."


def _literal(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
