"""`moro init --from`, with configs for Axolotl and LLaMA-Factory."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from moro_core.config.convert.datasets import USUAL_COLUMNS
from moro_core.config.resolve import resolve, validate
from moro_core.config.settings import DatasetSettings
from moro_core.config.sources import from_file
from moro_core.data.columns import ColumnFinder

AXOLOTL = {"base_model": "orchard/absent", "datasets": [{"path": "rows.jsonl"}], "adapter": "lora"}
FACTORY = {"model_name_or_path": "orchard/absent", "stage": "sft", "dataset": "plums"}


def write_rows(path, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"instruction": f"Row {n}?", "output": "Yes."}) + "\n" for n in range(count)))


def describe(folder, **datasets):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "data" / "dataset_info.json").write_text(json.dumps(datasets, indent="\t"))


@pytest.fixture
def convert(tmp_path, monkeypatch, moro):
    """Convert a config, and read the result as `moro train` would."""
    monkeypatch.chdir(tmp_path)
    describe(tmp_path, plums={"file_name": "plums.jsonl"}, figs={"file_name": "figs.jsonl"})

    def run(config, flags="", name="other.yaml", output="moro.yaml"):
        Path(name).write_text(config if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False))
        result = moro(f"init --from {name} --output {output} {flags}")
        assert (result.code, result.err) == (0, "")
        text = Path(output).read_text()
        assert text in result.out
        written = {item.key: item for item in from_file(Path(output))}
        is_on_the_hub = "start_from: orchard/" in text  # `resolve` would fetch it
        settings = validate(written) if is_on_the_hub else resolve(written.values())
        listing = text.partition("Not carried over")[2].partition("Carried over, with a difference")[0]
        left = set(re.findall(r"^# - (\S+) \(", listing, re.MULTILINE))
        return SimpleNamespace(settings=settings, values=settings.flat(), left=left, text=text)

    return run


def check(result, values, left):
    assert ({key: result.values[key] for key in values}, result.left) == (values, set(left.split()))


@pytest.mark.parametrize(
    ("keys", "values", "left"),
    [
        ({}, {"training.batch_size": 1, "training.gradient_accumulation_steps": 1, "adapter.type": "lora"}, ""),
        ({"adapter": None, "lora_r": 4, "wandb_project": None}, {"adapter.type": "none"}, "lora_r"),
        ({"adapter": None, "load_in_8bit": True}, {"model.quantization": "none"}, "load_in_8bit"),
        ({"adapter": "qlora", "load_in_8bit": False}, {"model.quantization": "nf4", "adapter.type": "lora"}, ""),
        ({"adapter": "QLoRA", "lr_scheduler": "Linear"}, {"model.quantization": "nf4"}, ""),
        ({"load_in_8bit": True, "load_in_4bit": False}, {"model.quantization": "int8"}, ""),
        ({"lora_target_linear": True, "lora_target_modules": ["q_proj"]}, {"adapter.target_modules": "auto"}, ""),
        ({"lora_target_modules": ["q_proj"]}, {"adapter.target_modules": ["q_proj"]}, ""),
        ({"lora_target_modules": r"layers\.\d+"}, {}, "lora_target_modules"),
        (
            {"lora_modules_to_save": ["lm_head"], "peft_use_dora": True, "lora_r": 4, "lora_alpha": 6},
            {"adapter.modules_to_save": ["lm_head"], "adapter.use_dora": True, "adapter.r": 4, "adapter.alpha": 6},
            "",
        ),
        ({"lora_model_dir": "orchard/lora", "lora_r": 4}, {"adapter.start_from": "orchard/lora"}, "lora_r"),
        ({"bf16": "auto", "fp16": None}, {"training.precision": "auto"}, ""),
        ({"bf16": "auto", "fp16": True}, {"training.precision": "fp16"}, ""),
        ({"bf16": False, "fp16": False}, {"training.precision": "fp32"}, ""),
        ({"optimizer": "adamw_bnb_8bit"}, {"training.optimizer": "adamw_8bit"}, ""),
        ({"optimizer": "lion_8bit", "lr_scheduler": "rex", "rl": "orpo"}, {}, "optimizer lr_scheduler rl"),
        ({"rl": "dpo", "rl_beta": 0.3}, {"training.objective": "dpo", "training.beta": 0.3}, ""),
        ({"lr_scheduler": "constant", "warmup_steps": 9}, {"training.warmup_ratio": 0}, "warmup_steps"),
        ({"lr_scheduler": "constant_with_warmup", "warmup_steps": 9}, {"training.warmup_steps": 9}, ""),
        ({"batch_size": 12, "micro_batch_size": 3}, {"training.gradient_accumulation_steps": 4}, ""),
        ({"eval_steps": 0.1, "save_steps": 7}, {"training.save_steps": 7}, "eval_steps"),
        ({"val_set_size": 0}, {"dataset.validation_ratio": 0}, ""),
        ({"val_set_size": 50}, {}, "val_set_size"),
        ({"chat_template": "llama3"}, {"model.chat_template": None}, "chat_template"),
        ({"chat_template_jinja": "{{ messages }}"}, {"model.chat_template": None}, "chat_template_jinja"),
        (
            {"tokens": ["<a>"], "special_tokens": {"eos_token": "<e>", "additional_special_tokens": ["<b>"]}},
            {"model.special_tokens": ["<a>", "<b>"]},
            "special_tokens.eos_token",
        ),
        (
            {"default_system_message": "One.\nTwo: 2\n", "train_on_inputs": True, "sequence_len": 99},
            {"dataset.system_prompt": "One.\nTwo: 2\n", "dataset.train_on_prompt": True, "dataset.max_seq_length": 99},
            "",
        ),
        ({"fsdp_config": {"a": {"b": 1}, "c": None}, "cutoff_len": 9}, {}, "fsdp_config.a.b cutoff_len"),
        (
            {"datasets": [{"path": "orchard/rows", "name": "en", "split": "chat[:5%]", "revision": "v2", "shards": 2}]},
            {"dataset.source": ["hf:orchard/rows@v2"], "dataset.subset": "en", "dataset.split": "chat"},
            "datasets[0].split datasets[0].shards",
        ),
        (
            {"datasets": [{"path": "orchard/a", "split": "chat"}, {"path": "orchard/b", "data_files": "b.json"}]},
            {"dataset.source": ["hf:orchard/a", "hf:orchard/b"], "dataset.split": "train"},
            "datasets[0].split datasets[1].data_files",
        ),
        (
            {"test_datasets": [{"path": "orchard/rows", "split": "test"}]},
            {"dataset.validation_source": None},
            "test_datasets[0].path test_datasets[0].split",
        ),
        ({"datasets": [{"path": "data", "split": "chat"}]}, {"dataset.split": "chat"}, ""),
        (
            {"use_tensorboard": True, "wandb_project": "a", "use_mlflow": False, "mlflow_experiment_name": "b"},
            {"training.report_to": ["tensorboard", "wandb"]},
            "wandb_project mlflow_experiment_name",
        ),
        ({"datasets": [{"path": "s3://bucket/rows"}]}, {}, "datasets[0].path"),
    ],
)
def test_the_keys_of_axolotl_keep_their_meaning_or_are_listed(convert, keys, values, left):
    check(convert(AXOLOTL | keys), values, left)


@pytest.mark.parametrize(
    ("datasets", "columns", "left"),
    [
        ([{"type": "completion", "field": "body"}], {"text": "body"}, ""),
        (
            [{"field_messages": "talk", "message_property_mappings": {"role": "from", "content": "said"}}],
            {"messages": "talk"},
            "datasets[0].message_property_mappings.content",
        ),
        (
            [{"type": {"field_instruction": "q", "field_output": "a", "format": "{instruction} {input}"}}],
            {"prompt": "q", "completion": "a", "input": "input"},
            "datasets[0].type.format",
        ),
        ([{"field_messages": "conversations"}, {"type": "alpaca"}], {}, ""),
        ([{"field_messages": "talk"}, {"type": "oasst"}], {}, "datasets[0].field_messages datasets[1].type"),
    ],
)
def test_columns_are_carried_over_where_all_datasets_share_them(convert, datasets, columns, left):
    result = convert(AXOLOTL | {"datasets": [{"path": f"{n}.jsonl"} | each for n, each in enumerate(datasets)]})
    assert (result.settings.dataset.columns.model_dump(exclude_none=True), result.left) == (columns, set(left.split()))


def test_the_columns_that_need_no_naming_are_found():
    finder = ColumnFinder(DatasetSettings(source=["a"]))
    for part, names in USUAL_COLUMNS.items():
        for name in names:
            beside = ("instruction",) if part == "input" else ()
            assert finder.layout((*beside, name)).columns[part] == name


@pytest.mark.parametrize(
    ("keys", "values", "left"),
    [
        (
            {},
            {"adapter.r": 8, "adapter.alpha": 16, "training.learning_rate": 5e-5, "training.epochs": 3}
            | {"training.batch_size": 8, "training.lr_scheduler": "linear", "training.warmup_ratio": 0},
            "",
        ),
        ({"lora_rank": 64, "lora_target": "all"}, {"adapter.alpha": 128, "adapter.target_modules": "auto"}, ""),
        (
            {"lora_target": "q_proj, v_proj", "additional_target": "lm_head", "add_special_tokens": "<a>,<b>"},
            {"adapter.target_modules": ["q_proj", "v_proj"], "adapter.modules_to_save": ["lm_head"]}
            | {"model.special_tokens": ["<a>", "<b>"]},
            "",
        ),
        ({"finetuning_type": "full", "lora_rank": 4}, {"adapter.type": "none"}, "lora_rank"),
        ({"finetuning_type": "freeze", "stage": "rm", "template": "qwen"}, {}, "finetuning_type stage template"),
        ({"stage": "kto", "pref_beta": 0.2}, {"training.objective": "kto", "training.beta": 0.2}, ""),
        ({"stage": "dpo", "pref_loss": "simpo"}, {"training.objective": "dpo"}, "pref_loss"),
        ({"adapter_name_or_path": "orchard/a", "lora_rank": 4}, {"adapter.start_from": "orchard/a"}, "lora_rank"),
        ({"adapter_name_or_path": "orchard/a,orchard/b"}, {"adapter.start_from": None}, "adapter_name_or_path"),
        ({"quantization_bit": 4, "quantization_method": "bnb"}, {"model.quantization": "nf4"}, ""),
        ({"quantization_bit": 3}, {"model.quantization": "none"}, "quantization_bit"),
        ({"warmup_steps": 0, "warmup_ratio": 0.2}, {"training.warmup_steps": None, "training.warmup_ratio": 0.2}, ""),
        ({"max_steps": -1, "report_to": "none"}, {"training.max_steps": None, "training.report_to": []}, ""),
        ({"report_to": ["neptune", "tensorboard"]}, {"training.report_to": ["tensorboard"]}, "report_to"),
        ({"max_samples": 30}, {"dataset.max_samples": 30}, ""),
        ({"dataset": "plums,figs", "max_samples": 30}, {"dataset.max_samples": 60}, ""),
        ({"dataset": "plums,figs", "interleave_probs": "0.5,0.5"}, {"dataset.weights": None}, "interleave_probs"),
        ({"dataset": "plums,pears"}, {}, "dataset"),
        ({"dataset_dir": "elsewhere"}, {}, "dataset_dir dataset"),
        ({"dataset_dir": "ONLINE", "dataset": "orchard/rows"}, {"dataset.source": ["hf:orchard/rows"]}, ""),
    ],
)
def test_the_keys_of_llama_factory_keep_their_meaning_or_are_listed(convert, keys, values, left):
    check(convert(FACTORY | keys), values, left)


def test_a_dataset_is_looked_up_in_dataset_info(convert, tmp_path):
    columns = {"prompt": "q", "query": "more", "response": "a", "images": "seen"}
    describe(tmp_path, plums={"hf_hub_url": "orchard/plums", "subset": "en", "columns": columns, "num_samples": 5})
    result = convert(json.dumps(FACTORY | {"default_system": "😀", "bf16": True}, indent="\t"), name="other.json")
    values = {"dataset.source": ["hf:orchard/plums"], "dataset.subset": "en", "dataset.system_prompt": "😀"}
    check(result, values | {"training.precision": "bf16"}, "plums.columns.images plums.num_samples")
    named = result.settings.dataset.columns
    assert (named.prompt, named.input, named.completion) == ("q", "more", "a")
    assert "Not fitted: hf:orchard/plums is on the Hub" in result.text


@pytest.mark.parametrize(("strategy", "weights"), [("interleave_under", [0.25, 1]), ("interleave_over", [1, 4])])
def test_shares_and_counts_are_worked_out_from_the_rows(convert, tmp_path, strategy, weights):
    write_rows(tmp_path / "data/plums.jsonl", 40)
    write_rows(tmp_path / "data/figs.jsonl", 10)
    keys = {"dataset": "plums,figs", "mix_strategy": strategy, "interleave_probs": "0.5,0.5", "val_size": 5}
    result = convert(FACTORY | keys)
    check(result, {"dataset.weights": weights, "dataset.validation_ratio": 0.1}, "")
    assert "Not fitted to the card: orchard/absent is not in the cache" in result.text


@pytest.mark.parametrize("home", [".", "project", "project/configs"])
def test_paths_lead_to_the_same_files_from_the_written_config(convert, tmp_path, home):
    for folder in ("project/configs", "out", f"{home}/base", f"{home}/earlier"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / home / "earlier/adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    for name in ("rows/a.jsonl", "held.jsonl", "chat.jinja"):
        write_rows(tmp_path / home / name, 3)
    keys = {"base_model": "base", "lora_model_dir": "earlier", "chat_template_jinja": "chat.jinja", "output_dir": "o"}
    keys |= {"datasets": [{"path": "json", "data_files": ["rows/a.jsonl"]}], "test_datasets": [{"path": "held.jsonl"}]}
    result, home = convert(AXOLOTL | keys, name="project/configs/a.yml", output="out/moro.yaml"), tmp_path / home
    paths = {"model.name": "base", "adapter.start_from": "earlier", "model.chat_template": "chat.jinja"}
    values = {key: str(home / name) for key, name in (paths | {"training.output_dir": "o"}).items()}
    values |= {"dataset.source": [str(home / "rows/a.jsonl")], "dataset.validation_source": [str(home / "held.jsonl")]}
    check(result, values, "")


def test_an_adapter_that_is_not_here_is_written_all_the_same(convert, moro, tmp_path, tiny_model):
    write_rows(tmp_path / "rows.jsonl", 8)
    Path("a.yml").write_text(yaml.safe_dump(AXOLOTL | {"base_model": str(tiny_model), "lora_model_dir": "./gone"}))
    assert "Not fitted to the card: adapter.start_from" in moro("init --from a.yml").out
    assert yaml.safe_load(Path("moro.yaml").read_text())["adapter"] == {"type": "lora", "start_from": "./gone"}


def test_flags_override_the_file_and_another_moro_yaml_is_not_read(convert, tmp_path):
    (tmp_path / "moro.yaml").write_text("adapter: {dropout: 0.5}")
    result = convert(FACTORY | {"lora_rank": 4}, "--set adapter.r=2 --model orchard/other", output="new.yaml")
    check(result, {"adapter.r": 2, "model.name": "orchard/other", "adapter.dropout": 0}, "")


def test_a_key_given_twice_is_listed_and_no_secret_is_written(convert):
    result = convert(yaml.safe_dump(FACTORY) + "seed: 1\nseed: 2\nhf_hub_token: hf_plum\n")
    check(result, {"project.seed": 2}, "seed hf_hub_token")
    assert "seed (line 4)" in result.text and "hf_plum" not in result.text


def test_what_is_carried_over_is_not_refitted_and_trains(convert, moro, tmp_path, tiny_model):
    write_rows(tmp_path / "rows.jsonl", 8)
    keys = {"base_model": str(tiny_model), "gradient_accumulation_steps": 4, "val_set_size": 0}
    result = convert(AXOLOTL | keys, "--device cpu")
    check(result, {"training.epochs": 1, "training.gradient_accumulation_steps": 4}, "")
    assert "Not fitted" not in result.text
    assert moro("train").code == 0


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("a.yaml", "# notes\nservices: {web: 1}", "a.yaml, line 2: this is neither"),
        ("a.yaml", "", "a.yaml, line 1: this is neither"),
        ("a.yaml", "model: {name: a}", "Pass it with --config"),
        ("a.yaml", "base_model: a\n  lora_r: 4", "a.yaml, line 2: not YAML"),
        ("a.json", '{"stage": "sft",\n"template": "a" "b"}', "a.json, line 2: not JSON"),
        ("a.yaml", "base_model: a\ndatasets: &a [*a]", "a.yaml, line 2: settings may be nested"),
        ("a.yaml", "stage: sft", "names no model"),
    ],
)
def test_a_file_that_cannot_be_converted_is_named(convert, moro, tmp_path, name, text, says):
    (tmp_path / name).write_text(text)
    result = moro(f"init --from {name}")
    assert result.code == 2 and says in result.err
    assert not (tmp_path / "moro.yaml").exists()


@pytest.mark.parametrize("config", [AXOLOTL, FACTORY])
def test_training_with_such_a_config_points_to_the_conversion(convert, moro, tmp_path, config):
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    assert "`moro init --from a.yaml`" in moro("train --config a.yaml").err
