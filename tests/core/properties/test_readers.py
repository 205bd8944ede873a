"""Each reader meets any bytes with a result or a clear error."""

import gzip
import json
from contextlib import closing, suppress

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moro_core.cli.doctor import doctor
from moro_core.cli.status import status
from moro_core.config.changes import LIVE_KEYS
from moro_core.config.resolve import resolve, to_toml
from moro_core.config.settings import known_keys
from moro_core.config.sources import from_assignment, from_file
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.commands import ACTIONS, Command, Mailbox, send
from moro_core.run.directory import RunDirectory
from moro_core.run.loglines import log_line
from moro_core.run.reader import RunReader
from tests.support.journals import one_of_each_event
from tests.support.reading import chat, jsonl, read
from tests.support.workshop import wait_until

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
SYNTAX = [*"\"'{}[]:,=#&*!|>-\\\n\r\t\0 ", "null", "1e999", "nan", "!!python/name:x ", "!!binary ", "\\ud800", "\ufeff"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5) | st.sampled_from([0, -1, 2**31, 2**63, 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)
CONFIGS = {
    "moro.yaml": b"model: {name: m}\ndataset:\n  source: [a.jsonl]\n  columns: {text: t}\ntraining:\n  epochs: 2\n",
    "moro.toml": b'[model]\nname = "m"\n[dataset]\nsource = ["a.jsonl"]\n[training]\nlearning_rate = 2e-4\n',
}
TURNS = chat(("user", "Hi"), {"role": "assistant", "content": [{"type": "text", "text": "Yo"}]}, tools=[{"name": "f"}])
DATA = {
    "data.jsonl": jsonl(TURNS, {"prompt": "a", "completion": "b"}, {"text": "c"}).encode(),
    "data.json": json.dumps({"data": [{"instruction": "a", "input": "", "output": "b"}, TURNS]}, indent=1).encode(),
    "data.csv": b'prompt,completion\n"a, b",c\nd,"e\nf"\n',
    "data.md": b"# One\n\nfig\n\n## Two\n\nplum\n",
    "data.jsonl.gz": gzip.compress(b'{"text": "fig"}\n' * 9, mtime=0),
    "data.parquet": b"PAR1\x15\x04\x15\x10\0\0\0\0\x08\0\0\0PAR1",
}
KERNEL_LOG = b"[1.5] NVRM: Xid (PCI:0000:3b:00): 79, pid=12, name=x\nNVRM: GPU 0000:3b:00.0: has fallen off the bus\n"


@st.composite
def near(draw, sample):
    """Any bytes at all, or far more often `sample` with a few edits, which get past a reader's first check."""
    content, noise = sample, st.binary(max_size=8) | st.sampled_from(SYNTAX).map(str.encode)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(noise) + content[at + draw(st.integers(0, 6)) :]
    return draw(st.sampled_from([content] * 5 + [draw(st.binary())]))


@pytest.mark.parametrize("name", CONFIGS)
@in_one_folder
@given(st.data())
def test_any_config_file(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.draw(near(CONFIGS[name])))
    try:
        assert to_toml(resolve(from_file(tmp_path / name)))
    except BadInput as problem:
        assert name in str(problem) or " is named. " in str(problem)


@given(st.sampled_from(known_keys()), VALUES.map(json.dumps) | st.text())
def test_any_value_for_any_setting(key, value):
    try:
        given = [
            item for each in ("model.name=m", "dataset.source=d", f"{key}={value}") for item in from_assignment(each)
        ]
        assert to_toml(resolve(given))
    except BadInput as problem:
        assert "--set" in str(problem) or " is named. " in str(problem)


@pytest.mark.parametrize("name", DATA)
@in_one_folder
@given(st.data())
def test_any_data_file(tmp_path, name, data):
    try:
        reading = read(tmp_path, data.draw(near(DATA[name])), name)
    except BadInput as problem:
        assert name in str(problem)
    else:
        assert len(reading.samples) + len(reading.skips) == reading.survey.rows


@in_one_folder
@given(near(KERNEL_LOG))
def test_any_kernel_log(tmp_path, capsys, content):
    (log := tmp_path / "kernel.log").write_bytes(content)
    try:
        doctor(log, as_json=True)
    except BadInput as problem:
        assert str(log) in str(problem)
    else:
        assert {each["severity"] for each in json.loads(capsys.readouterr().out)["findings"]} <= {
            "info",
            "restart",
            "hardware",
        }


def assert_opens(run, content, capsys):
    run.events.write_bytes(content)
    with suppress(BadInput):  # from a newer release
        reader = RunReader(run)
        assert all((log_line(event, reader.state) or "[").startswith(("[", "Step")) for event in reader.new_events())
        status(str(run.path), as_json=False)
        status(str(run.path), as_json=True)
        assert json.loads(capsys.readouterr().out.splitlines()[-1], parse_constant=pytest.fail)["step"] >= 0


@in_one_folder
@given(near(b"".join(map(events.encode, one_of_each_event()))))
def test_any_bytes_in_a_journal(tmp_path, capsys, content):
    assert_opens(RunDirectory(tmp_path), content, capsys)


@pytest.mark.parametrize("value", [None, 0, -1, 2**63, 10**400, 1.7e308, -1.7e308, 5e-324, "", []])
def test_any_field_of_a_journal_may_hold_an_extreme(tmp_path, capsys, value):
    lines = msgspec.to_builtins(one_of_each_event())
    for part in [lines[0]["settings"], *{line["type"]: line for line in lines}.values()]:
        for key, usual in part.items():
            part[key] = value
            assert_opens(RunDirectory(tmp_path), jsonl(*lines).encode(), capsys)
            part[key] = usual


@in_one_folder
@given(near(b'{"action": "set", "arguments": ["a=b"], "id": "1"}\n{"action": "pause"}\n'))
def test_any_bytes_in_the_mailbox_leave_it_working(tmp_path, content):
    with (run := RunDirectory(tmp_path)).locked():
        run.mailbox.write_bytes(content)
        with closing(Mailbox(run)) as mailbox:
            send(run, command := Command("checkpoint"))
            assert (mailbox.take()[-1], mailbox.take()) == (command, [])


def test_any_command_gets_one_answer_and_the_run_goes_on(shop):
    keys = [key for key in LIVE_KEYS if key != "training.learning_rate"]  # a wild rate does end a run
    assignments = st.builds("{}={}".format, st.sampled_from(keys), VALUES.map(json.dumps) | st.text(max_size=5))
    actions = st.sampled_from([each for each in ACTIONS if each != "stop"]) | st.just("set") | st.text(max_size=5)

    @given(actions, st.lists(assignments | st.text(max_size=5), max_size=2))
    def answered(action, arguments):
        answer = run.command(action, *arguments)
        assert answer["message"] and len(run.events("command", id=answer["id"])) == 1

    with shop.running() as run:
        answered()
        run.command("resume")
        steps = len(run.losses)
        assert wait_until(lambda: len(run.losses) > steps)
