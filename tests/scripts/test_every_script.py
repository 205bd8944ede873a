"""What holds for a Trainer, an SFTTrainer and a plain loop alike."""

import os
import signal

import pytest
import torch

from tests.support.scripts import (
    STEPS,
    Classifier,
    WithSFTTrainer,
    WithTrainer,
    assert_same,
    not_finite_once,
    once_at,
    too_large,
)

EARLY_CHECKPOINTS = {"save_steps": 2, "certify_after": 1, "keep_checkpoints": 9}


@pytest.fixture(params=[WithTrainer, WithSFTTrainer, Classifier])
def script(request, tmp_path):
    return lambda name="run", **options: request.param(tmp_path / name, **options)


@pytest.fixture
def unwrapped(script):
    return script("unwrapped", heals=False).train()


def test_without_a_fault_the_weights_are_those_of_the_unwrapped_run(script, unwrapped):
    healed = script().train()
    assert_same(healed, unwrapped)
    assert healed.run.column("step", "step") == list(range(1, STEPS + 1))
    assert healed.run.log.endswith("0 data loss\n") and not healed.run.levels
    assert not any(module._forward_hooks for module in list(healed.model.modules())[-1:])


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_shortage_of_memory_changes_nothing(script, unwrapped, phase):
    limit = 3 if isinstance(unwrapped, Classifier) else 100
    healed = script(fault=too_large(limit, phase=phase)).train()
    assert_same(healed, unwrapped, 1e-5)
    phases = {"forward", "evaluation"} if phase == "forward" else {phase}  # a check of the weights heals too
    assert (healed.run.levels, set(healed.run.column("oom", "phase"))) == ({1, 2}, phases)
    assert "WARN] Level" not in healed.run.log and "cannot be checked" not in healed.run.log


def test_a_nan_rolls_back_and_cuts_the_rate(script):
    clean, healed = script("clean").train(), script(fault=not_finite_once(8), **EARLY_CHECKPOINTS).train()
    [rollback] = healed.run.events("rollback")
    assert (rollback["step"], rollback["to_step"], rollback["lr_scale"]) == (8, 6, 0.8)
    assert healed.run.column("step", "step") == [*range(1, 8), *range(7, STEPS + 1)]
    assert healed.run.column("step", "lr")[7:] == pytest.approx([0.8 * lr for lr in clean.run.column("step", "lr")[6:]])
    assert healed.run.losses[7] == clean.run.losses[6] and healed.run.losses[8] != clean.run.losses[7]
    assert all(value.isfinite().all() for value in healed.weights.values())


@pytest.mark.parametrize("to_step", [0, 2, 6, 8])
def test_a_rollback_on_request_replays_the_same_steps(script, unwrapped, to_step):
    healed = script(**EARLY_CHECKPOINTS).train(body=once_at(10, lambda script: script.send("rollback", str(to_step))))
    assert healed.run.column("step", "step") == [*range(1, 11), *range(to_step + 1, STEPS + 1)]
    assert_same(healed, unwrapped)


@pytest.mark.parametrize("step", [5, 6])
def test_a_signal_stops_it_and_the_same_script_resumes(script, unwrapped, step):
    with pytest.raises(SystemExit, match="75"):
        script().train(body=once_at(step, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    resumed = script().train()
    assert resumed.run.column("ready", "step") == [0, step]
    assert_same(resumed, unwrapped)


def test_a_stop_in_the_middle_of_a_step_saves_none_of_it(script, unwrapped):
    def stop(script, _size, output):
        if script.step == 3:
            script.send("stop")
            torch.rand(1)
            too_large(0, steps=[4])(script, 1, output)

    with pytest.raises(SystemExit, match="75"):
        script(fault=stop).train()
    assert_same(script().train(), unwrapped)


def test_resuming_passes_over_a_broken_checkpoint(script, unwrapped):
    with pytest.raises(SystemExit):
        (stopped := script(**EARLY_CHECKPOINTS)).train(body=once_at(7, lambda script: script.send("stop")))
    next(stopped.run.run.checkpoints.glob("step-000007/*.safetensors")).write_bytes(b"torn")
    resumed = script().train()
    assert resumed.run.column("ready", "step") == [0, 6]
    assert_same(resumed, unwrapped)


def test_a_finished_run_is_shelved_and_the_scripts_own_files_stay(script):
    first = script().train()
    first.run.run.final.mkdir()
    again = script().train()
    assert (len(again.run.losses), again.run.run.final.is_dir()) == (STEPS, True)
    assert (again.run.path / "earlier/001/events.jsonl").is_file()


def test_the_scripts_own_error_is_recorded_and_raised(script):
    with pytest.raises(ZeroDivisionError):
        (broken := script(fault=lambda script, *_: 1 / 0 if script.step == 3 else None)).train()
    assert (broken.run.finished["status"], broken.run.checkpoints[-1]) == ("crashed", 3)
    assert not broken.run.run.has_trainer()
