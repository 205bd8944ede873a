import pytest

from moro_core.cli.train_options import TrainOptions
from moro_core.config.resolve import resolve, to_toml
from moro_core.config.sources import from_assignment, from_file
from moro_core.errors import BadInput

LEAST = "model: {name: org/model}\ndataset: {source: data.jsonl}\n"


def load(folder, text, *assignments, name="moro.yaml", encoding="utf-8"):
    (folder / name).write_text(text, encoding)
    return resolve([*from_file(folder / name), *(item for each in assignments for item in from_assignment(each))])


def test_only_the_model_and_the_data_are_required(tmp_path):
    settings = load(tmp_path, LEAST)
    assert (settings.project.name, settings.learning_rate, settings.memory.safety_margin_mb) == (
        "model-data",
        2e-4,
        1024,
    )
    assert load(tmp_path, LEAST, "adapter.type=none").learning_rate == 2e-5


def test_paths_are_relative_to_the_file_and_flags_to_the_shell(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)
    settings = load(project, LEAST, "training.checkpoint_dir=saves")
    assert settings.dataset.source == [str(project / "data.jsonl")]
    assert (settings.training.output_dir, settings.training.checkpoint_dir) == (
        str(project / "runs"),
        str(tmp_path / "saves"),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rate_in_scientific_notation_is_a_number(tmp_path, encoding):
    assert load(tmp_path, LEAST + "training:\r\n  learning_rate: 3e-5\r\n", encoding=encoding).learning_rate == 3e-5


def test_resolved_settings_survive_toml(tmp_path):
    settings = load(tmp_path, LEAST, "dataset.columns={prompt: a b, completion: é}", "adapter.target_modules=[q, v]")
    assert load(tmp_path, to_toml(settings).decode(), name="config.toml") == settings


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (
            LEAST + "training:\n  learning_rat: 1",
            "line 4: training.learning_rat .* Did you mean training.learning_rate",
        ),
        (LEAST + "trainig: {epochs: 2}", "line 3: trainig .* Did you mean training"),
        (LEAST + "training: {lr: 1}", "Did you mean training.learning_rate"),
        (LEAST + "training: {spike_factor: 2}", "Did you mean healing.spike_factor"),
        (LEAST + "training: {batch_size: 0}", "line 3: training.batch_size is '0'"),
        (LEAST + "training: {batch_size: yes}", "should be a valid integer"),
        (LEAST + "training: {learning_rate: .nan}", "training.learning_rate"),
        (LEAST + "healing: {clamp: windows}", "Did you mean window"),
        (LEAST + "training: 3", "is a section"),
        (LEAST + "model: {name: other}", "line 3: model is already given on line 1"),
        (LEAST + "training:\n\tepochs: 2", "line 4: .* spaces, not tabs"),
        ("dataset: {source: a}", "No model is named"),
        ("- a\n- b", "expected sections"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_the_fix(tmp_path, text, says):
    with pytest.raises(BadInput, match=says):
        load(tmp_path, text)


def test_yaml_changes_no_value_behind_the_users_back(tmp_path):
    text = "project: {name: 2024-01-02, seed: 010}\nmodel: {name: a, revision: 1.10}\n"
    settings = load(tmp_path, text + "dataset: {source: b, deduplicate: yes}")
    assert (settings.project.name, settings.project.seed, settings.model.revision) == ("2024-01-02", 10, "1.10")
    assert settings.dataset.deduplicate is True


MOROAI = """
project: {name: visits, privacy_mode: strict}
model: {name: some/model, quantization: nf4}
dataset:
  source: data.jsonl
  pii_scan: true
  min_quality_score: 0.5
  eval_ratio: 0.1
  replay_ratio: 0.1
  domain_glossary: {bp: blood pressure}
adapter: {r: 8, bias: lora_only}
eval: {suites: [a.yaml]}
release: {export: {formats: [gguf]}}
"""


def test_a_moroai_file_loads_with_one_notice(tmp_path):
    (tmp_path / "moro.yaml").write_text(MOROAI)
    settings, [notice] = TrainOptions(config=tmp_path / "moro.yaml").settings()
    assert (settings.adapter.bias, settings.model.quantization) == ("lora_only", "nf4")
    assert notice.endswith(
        "project.privacy_mode, dataset.pii_scan, dataset.min_quality_score, dataset.eval_ratio, "
        "dataset.replay_ratio, dataset.domain_glossary, eval, release"
    )


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "a: &a [*a]",
        "a: " + "[" * 5000 + "]" * 5000,
    ],
    ids=["aliases", "loop", "nesting"],
)
def test_a_file_that_would_explode_is_refused(tmp_path, text):
    with pytest.raises(BadInput, match=r"line \d+: settings may be nested 32 deep"):
        load(tmp_path, text)


def test_settings_pasted_from_a_web_page_load(tmp_path):
    pasted = "```yaml\nmodel:\n\xa0\xa0name:\xa0some/model\ndataset: {source: a.csv}\n```\n"
    assert load(tmp_path, pasted).model.name == "some/model"
