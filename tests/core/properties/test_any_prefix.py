"""A viewer may find a journal at any length, and a crash may leave it at any."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader, recorded_state
from tests.support.workshop import Workshop, text_of, texts


@pytest.fixture(scope="module")
def journal(tmp_path_factory, tiny_model):
    """Of a run with splits, rollbacks, clamps, validations, a stop and a resume."""
    shop = Workshop(tmp_path_factory.mktemp("stormy"), tiny_model)
    shop.write([*texts(58), {"text": text_of(90)}, {"text": text_of(99)}])
    shop.settings |= {"training.epochs": 2, "training.save_steps": 4, "training.eval_steps": 5}
    shop.settings |= {"dataset.max_seq_length": 64, "dataset.validation_ratio": 0.05, "healing.certify_after": 2}
    drills = ["oom@2", "nan@9", "spike@15", "corrupt@17", "nan@27"]
    shop.train(inject=drills, stop_after=19)
    return shop.train(inject=drills).run.events.read_bytes()


def summary(state):
    return state.state, state.step, state.curve.losses, state.checkpoints, state.data_loss.entries, state.remedies


@given(st.data())
def test_any_prefix_folds_to_a_valid_state_however_it_arrives(tmp_path_factory, journal, data):
    *earlier, end = sorted(data.draw(st.lists(st.integers(0, len(journal)), min_size=1, max_size=4)))
    reader = RunReader(run := RunDirectory(tmp_path_factory.getbasetemp()))
    for length in (*earlier, end):
        run.events.write_bytes(journal[:length])
        state = reader.catch_up()
    assert summary(state) == summary(RunReader(run).catch_up())

    assert list(state.curve.steps) == list(range(1, state.step + 1)) and state.step <= state.total_steps
    assert all(step <= state.step for step in [*state.checkpoints, *(each.step for each in state.validations)])
    assert all(entry.step <= state.step + 1 for entry in state.data_loss.entries)
    assert 0 <= state.goodput <= 1 and 0 < state.lr_scale <= 1
    assert all(each.seconds >= 0 and each.steps_redone >= 0 for each in state.story.incidents)
    if whole_lines := journal[:end].split(b"\n")[:-1]:
        last = json.loads(whole_lines[-1])
        assert state.state == (last["status"] if last["type"] == "finished" else "dead")
        assert recorded_state(run).state != "dead"
