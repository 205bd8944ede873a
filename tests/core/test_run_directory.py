"""A run's files when their directory is moved or deleted, the umask is not the usual one, or the clock is set."""

import errno
import os
import shutil
import stat
import time
from pathlib import Path

import pytest

from moro_core.files import atomic_folder
from moro_core.run import events
from moro_core.run.journal import open_journal
from moro_core.run.state import RunState
from tests.support.workshop import Record, assert_same_weights

SAVING = {"training.save_steps": 2}


def once_after(step, action):
    done = []

    def listen(event):
        if isinstance(event, events.Step) and event.step == step and not done:
            done.append(action())

    return listen


@pytest.mark.parametrize("step", [5, 10])
def test_a_trainer_whose_directory_is_deleted_spares_its_successor_and_saves_beside_it(shop, step):
    def delete_and_start_another():
        shutil.rmtree(shop.record().path)
        shop.train({"training.max_steps": 3})

    successor = shop.train(on_event=once_after(step, delete_and_start_another))
    assert_same_weights(successor, shop.train({"training.max_steps": 3}, "alone"))
    assert (successor.checkpoints, successor.state.step, len(successor.events("finished"))) == ([0, 3], 3, 1)
    [saved] = map(Record, shop.folder.glob("runs/run-recovered-*"))
    assert (saved.finished["exit_code"], saved.checkpoints, len(saved.losses)) == (1, [step], step)
    assert str(saved.path) in saved.finished["message"] and saved.run.config.is_file()
    assert_same_weights(shop.train(name=saved.path.name), shop.train(name="unbroken"))


def test_a_run_that_is_moved_stays_whole(shop):
    moved = shop.record("moved")
    shop.train(SAVING, inject=["nan@9"], on_event=once_after(4, lambda: shop.record().path.rename(moved.path)))
    assert not shop.record().path.exists() and f"has moved to {moved.path}" in moved.log
    assert_same_weights(moved, shop.train(SAVING, "unmoved", inject=["nan@9"]))


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_every_file_follows_the_umask(shop, moro, umask):
    before = os.umask(umask)
    try:
        shop.train(SAVING)
        moro("export run runs/exported --merge")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (shop.folder / "runs").rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("seconds", [7200, -7200])
def test_a_jump_of_the_clock_is_in_no_duration(shop, monkeypatch, seconds):
    real, began = time.time, time.monotonic()

    def set_the_clock(event):
        if isinstance(event, events.Divergence):
            monkeypatch.setattr(time, "time", lambda: real() + seconds)

    state = shop.train({"training.max_steps": 20}, inject=["nan@4"], on_event=set_the_clock, stop_after=10).state
    elapsed, state.state = time.monotonic() - began, "training"
    assert state.finished.time == pytest.approx(real() + seconds, abs=60)
    assert 0 < state.story.incidents[0].seconds < state.wall_seconds < elapsed
    assert 0 < state.eta_seconds < elapsed


def test_a_folder_that_cannot_be_replaced_stays(tmp_path, monkeypatch):
    (tmp_path / "final").mkdir()
    (tmp_path / "final/old").touch()
    rename = Path.rename

    def fail_for_the_new_one(self, target):
        if (self / "new").exists():
            raise OSError(errno.EIO, "Input/output error")
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", fail_for_the_new_one)
    with pytest.raises(OSError, match="Input/output"), atomic_folder(tmp_path / "final") as draft:
        (draft / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["final", "old"]


def test_a_ledger_that_cannot_be_written_holds_up_the_end_of_the_run(shop):
    job = shop.job()
    job.run.control.mkdir(parents=True)
    job.run.ledger.symlink_to("/dev/full")
    with open_journal(job.run, RunState(), job.settings, None) as journal:
        journal.emit(events.SampleTouched(step=1, action="skip", file="data", line=1, reason="", tokens=1))
        assert journal.lacks_space
    assert "cannot be written (No space left on device)" in shop.record().log
