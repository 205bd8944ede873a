import pytest

from moro_core.cli.train_options import TrainOptions
from moro_core.config.resolve import resolve, to_toml
from moro_core.config.sources import from_assignment, from_file
from moro_core.config.template import config_text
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


DOTS = ".".join(["a"] * 100_000)


@pytest.mark.parametrize(
    "text",
    [
        f"{DOTS} = 1",
        f"[{DOTS}]",
        f"[[{DOTS}]]",
        f"x = {{{DOTS} = 1}}",
        f"x = [{{y = 1, {DOTS} = 1}}]",
        f'"{DOTS}" = 1',
        " . ".join(["'a#'", '"b\\""'] * 20_000) + " = 1",
        "x = " + "[" * 5000 + "]" * 5000,
        "x = " + "{a = " * 5000 + "1" + "}" * 5000,
        "x = [" + "1," * 60_000 + "]",
    ],
    ids=["key", "table", "tables", "inline", "in-array", "quoted", "spaced", "arrays", "inline-tables", "values"],
)
def test_toml_over_the_limits_is_refused_with_its_line(tmp_path, text):
    with pytest.raises(BadInput, match=r"moro.toml, line 4: settings may be nested 32 deep"):
        load(tmp_path, f'note = """one\n# two\n"""\n{text}\n', name="moro.toml")


def test_a_tables_depth_and_its_keys_add_up(tmp_path):
    def text(parts):
        return f"[{'.'.join('a' * 16)}]\n{'.'.join('b' * parts)} = 1\n"

    with pytest.raises(BadInput, match="line 1: a is not a setting"):
        load(tmp_path, text(16), name="moro.toml")
    with pytest.raises(BadInput, match="line 2: settings may be nested"):
        load(tmp_path, text(17), name="moro.toml")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_and_brackets_in_texts_and_comments_are_not_levels(tmp_path, quote):
    prompt = "a.[{" * 500
    text = f"# {DOTS}\nmodel.name = 'a'\n[dataset] # {prompt}\nsource = 'b'\nsystem_prompt = {quote}{prompt}{quote}\n"
    assert load(tmp_path, text, name="moro.toml").dataset.system_prompt == prompt


def test_a_toml_key_is_named_with_its_own_line(tmp_path):
    text = "[dataset]\nsource = [\n'a',\n]\nsystem_prompt = '''\n[model]\n'''\n[ 'training' ]\n\"epochs\" = -1\n"
    with pytest.raises(BadInput, match=r"line 9: training\.epochs is -1"):
        load(tmp_path, text, "model.name=a", name="moro.toml")


@pytest.mark.parametrize(
    ("name", "text", "flags", "says"),
    [
        ("moro.yaml", f"{LEAST}? {DOTS}\n: 1", [], "line 3: settings may be nested"),
        ("moro.yaml", LEAST, [f"{DOTS}=1"], "settings may be nested"),
        ("moro.yaml", LEAST, [f"training={{? {DOTS} : 1}}"], "settings may be nested"),
        ("moro.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", [], "line 2: settings may be nested"),
        ("moro.yaml", LEAST, [f"training.{'x' * 100_000}=1"], "is not a setting"),
        ("moro.yaml", LEAST, ["x" * 100_000], "write section.key=value"),
        ("moro.yaml", f"a: *{'x' * 100_000}", [], "line 1: not YAML"),
        ("moro.yaml", LEAST + "training: {epochs: !!timestamp soon}", [], "line 3: training.epochs is 'soon'"),
        ("moro.yaml", LEAST + "a: \x07", [], "line 3: not YAML"),
        ("moro.toml", f"{'x' * 100_000} = 1", [], "line 1: x+... is not a setting"),
        ("moro.toml", f"[{'x' * 100_000}]\n" * 2, [], "not TOML.*line 2"),
        ("moro.toml", f"training.epochs = 0x{'f' * 100_000}", [], "line 1: no setting takes a number"),
        ("moro.toml", 'a = "' + '\\"' * 100_000, [], "not TOML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_huge_key_or_value_gets_a_short_message(tmp_path, name, text, flags, says):
    with pytest.raises(BadInput, match=says) as refusal:
        load(tmp_path, text, *flags, name=name)
    assert len(str(refusal.value)) < 1000


@pytest.mark.parametrize(
    "text", ["Be brief.\n\n  - one: 'a' # b\n```\n", " padded ", "null", "1.10", "é\xa0😀\t\x85\u2028", "a,b", "[x]"]
)
def test_a_written_config_reads_back_the_same(tmp_path, text):
    settings = load(tmp_path, LEAST)
    settings.dataset.system_prompt, settings.model.special_tokens = text, [text, "<|end|>"]
    written = config_text(settings, {"dataset.system_prompt", "model.special_tokens"}, {"model.name": text}, tmp_path)
    assert load(tmp_path, written) == settings
