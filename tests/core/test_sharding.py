"""A model that is sharded among workers, in threads. Each run must match that of one worker."""

import gc
import os
import threading
import weakref
from contextlib import nullcontext
from gc import unfreeze
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

from moro_core.checkpoints.folder import Checkpoint, Damaged
from moro_core.engine.attempt import Attempt
from moro_core.engine.hardware import MemoryGuard
from moro_core.errors import ExitCode
from moro_core.healing.climb import Climb, TryAgain
from moro_core.model import sharding
from moro_core.model.rungs import ExactRungs
from moro_core.recipes.sharded_state import ShardedState
from tests.support.models import build_model, write_model
from tests.support.preferences import ROWS
from tests.support.workshop import assert_same_gradients, assert_same_weights

SHORT = {"training.max_steps": 8, "training.save_steps": 3, "evaluation.max_new_tokens": 3}
ALL_WEIGHTS = {"adapter.type": "none"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "two-layers", num_hidden_layers=2)


@pytest.fixture
def sharded(threads, model):
    threads.configure({"cluster.sharding": "full", "model.name": str(model)})
    return threads


def trains_as_one_worker(sharded, workers, inject=()):
    alone, run = sharded.shop.train(sharded.settings, "alone", inject=inject), sharded.run
    sharded.launch(workers, inject=inject)
    assert sharded.exit_codes() == {ExitCode.DONE}, run.log
    assert f"The model is sharded among {workers} workers" in run.log
    assert_same_gradients(run, alone)
    assert_same_weights(run, alone, tolerance=1e-4)
    assert run.column("validation", "loss") == pytest.approx(alone.column("validation", "loss"), abs=1e-4)
    return run, alone


@pytest.mark.parametrize(("adapter", "workers"), [("lora", 2), ("none", 3)])
def test_shards_heal_to_the_model_of_one_worker(sharded, shop, adapter, workers):
    sharded.configure(SHORT | {"adapter.type": adapter, "dataset.validation_ratio": 0.2})
    run, alone = trains_as_one_worker(sharded, workers, inject=["oom@2", "nan@7"])
    assert run.column("rollback", "to_step") == alone.column("rollback", "to_step") != []
    assert run.column("ready", "trainable_parameters") == alone.column("ready", "trainable_parameters")
    assert "cannot be checked" not in run.log
    assert "differs" not in run.log


def test_rows_of_new_tokens_cost_a_sharded_model_no_fast_path(sharded):
    sharded.configure({"training.max_steps": 2, "model.special_tokens": ["plum"]})
    run, _ = trains_as_one_worker(sharded, 2)
    assert "DTensor" not in run.log


def test_an_oom_anywhere_on_any_worker_heals_in_place(sharded, monkeypatch):
    """Each step fails once, on one of the workers, in another layer or collective of one of its passes."""
    workers, places = 2, 18
    sharded.configure(ALL_WEIGHTS | {"training.max_steps": workers * places})
    sharded.configure({"training.batch_size": 1, "training.gradient_accumulation_steps": 2 * workers})
    alone, run, attempt = sharded.shop.train(sharded.settings, "alone"), sharded.run, threading.local()
    usual_run, failed = Attempt.run, set()

    def run_until_its_place(self, *arguments):
        is_due = self.state and self.step not in failed and self.step % workers == self.worker
        attempt.step, attempt.places_left = self.step, (self.step - 1) // workers if is_due else -1
        try:
            return usual_run(self, *arguments)
        finally:
            attempt.places_left = -1

    def as_a_place(usual):
        def count_down(*arguments, **options):
            attempt.places_left = getattr(attempt, "places_left", -1) - 1
            if attempt.places_left == -1:
                failed.add(attempt.step)
                torch.empty(2**50)
            return usual(*arguments, **options)

        return count_down

    monkeypatch.setattr(Attempt, "run", run_until_its_place)
    monkeypatch.setattr(MemoryGuard, "between_layers", as_a_place(MemoryGuard.between_layers))
    monkeypatch.setattr(sharding._FsdpCommunication, "allocate", as_a_place(sharding._FsdpCommunication.allocate))
    monkeypatch.setattr(Climb, "remedy", lambda *_, **__: TryAgain(0))
    sharded.launch(workers)
    assert sharded.exit_codes() == {ExitCode.DONE}, run.log
    assert sorted(run.column("oom", "step")) == list(range(1, workers * places + 1))
    assert set(run.column("oom", "phase")) == {"forward", "backward"}
    assert_same_gradients(run, alone)
    assert_same_weights(run, alone, tolerance=1e-5)


def test_no_gradient_of_a_failed_backward_pass_outlives_the_check_of_a_rung(sharded, monkeypatch):
    monkeypatch.setattr(ExactRungs, "check_all", lambda _: None)  # as when the rungs are switched on during the run
    sharded.configure(ALL_WEIGHTS | {"training.max_steps": 2, "training.batch_size": 1})
    sharded.configure({"training.gradient_checkpointing": True})
    alone, run, passes = sharded.shop.train(sharded.settings, "alone"), sharded.run, [True]
    backward = ShardedState.backward

    def fail_once_below_the_last_layer(state, loss):
        if state._group.position and passes and passes.pop():
            state._model._root.model.norm.weight.register_post_accumulate_grad_hook(fail_once)
        backward(state, loss)

    def fail_once(_weight, failures=[True]):  # noqa: B006
        if failures and failures.pop():
            torch.empty(2**50)

    monkeypatch.setattr(ShardedState, "backward", fail_once_below_the_last_layer)
    sharded.launch(2)
    assert sharded.exit_codes() == {ExitCode.DONE}, run.log
    assert (run.column("oom", "phase"), run.column("heal", "rung")[-1]) == (["backward"], "offload")
    assert_same_gradients(run, alone)


@pytest.mark.parametrize(("objective", "adapter"), [("dpo", "none"), ("kto", "lora")])
def test_preferences_are_learned_against_the_sharded_start(sharded, shop, objective, adapter):
    shop.write(ROWS[objective](24))
    sharded.configure(SHORT | {"training.objective": objective, "adapter.type": adapter, "training.max_steps": 4})
    trains_as_one_worker(sharded, 2)


def test_an_overflow_in_one_shard_halves_the_loss_scale_of_all_once(sharded):
    sharded.configure(ALL_WEIGHTS | {"training.max_steps": 3, "training.precision": "fp16"})
    alone = sharded.shop.train(sharded.settings, "alone")
    usual, overflows = ShardedState.end_gradient, [True]

    def overflow_once(state):
        usual(state)
        if state._group.position and overflows and overflows.pop():
            state.gradients()[0].fill_(torch.inf)

    with patch.object(ShardedState, "end_gradient", overflow_once):
        sharded.launch(2)
        assert sharded.exit_codes() == {ExitCode.DONE}
    scales = [Checkpoint.all_in(each.run.checkpoints)[-1].verified().scaler["scale"] for each in (sharded.run, alone)]
    assert scales[0] == scales[1] / 2
    assert sharded.run.losses == pytest.approx(alone.losses, abs=0.01)


def test_shards_rescue_a_run_as_one_worker_does(threads, tuning):
    threads.configure(
        ALL_WEIGHTS | {"cluster.sharding": "full", "training.learning_rate": 0.5, "training.max_steps": 12}
    )
    alone, run = tuning.train(threads.settings, "alone"), threads.run
    threads.launch(2)
    assert threads.exit_codes() == {ExitCode.DONE}, run.log
    assert run.column("rollback", "lr_scale") == pytest.approx(alone.column("rollback", "lr_scale"))
    assert run.column("rollback", "lr_scale")[0] < 0.5  # a measured cut
    assert run.losses[-1] == pytest.approx(alone.losses[-1], abs=0.02)


def test_a_checkpoint_resumes_on_any_number_of_workers(sharded, shop):
    sharded.configure(ALL_WEIGHTS)
    for steps, workers in ((2, 1), (4, 3), (6, 2), (8, 1)):
        sharded.configure({"training.max_steps": steps})
        if workers == 1:
            shop.train(sharded.settings)
        else:
            sharded.launch(workers)
            assert sharded.exit_codes() == {ExitCode.DONE}, sharded.run.log
            sharded.end_the_launch()
    alone = shop.train(sharded.settings, "alone")
    assert sharded.run.column("step", "world_size") == [1, 1, 3, 3, 2, 2, 1, 1]
    assert_same_gradients(sharded.run, alone)
    assert_same_weights(sharded.run, alone, tolerance=1e-5)


def test_what_shards_write_is_read_by_pytorch_and_transformers(sharded):
    sharded.configure(ALL_WEIGHTS | {"training.max_steps": 2})
    sharded.launch(3)
    assert sharded.exit_codes() == {ExitCode.DONE}
    final, checkpoint = sharded.run.run.final, Checkpoint.all_in(sharded.run.run.checkpoints)[-1]
    model, report = transformers.AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    assert (model.config.architectures, model.dtype) == (["LlamaForCausalLM"], torch.float32)
    read = {f"weight/{name}": torch.empty_like(weight) for name, weight in model.named_parameters()}
    dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint.path)), no_dist=True)
    assert all(torch.equal(read[f"weight/{name}"], weight) for name, weight in model.named_parameters())

    with checkpoint.tensor_files()[-1].open("r+b") as last_workers:
        last_workers.seek(-1, os.SEEK_END)
        last_workers.write(b"\x55")
    with pytest.raises(Damaged):
        checkpoint.verified()


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_sharded_run_is_exported_layer_by_layer_as_one_worker_exports_it(sharded, shop, moro, adapter):
    stored_in_16_bits = write_model(shop.folder / "bf16", build_model(num_hidden_layers=2).bfloat16())
    sharded.configure({"model.name": str(stored_in_16_bits), "model.special_tokens": ["<tool>"]})
    sharded.configure({"adapter.type": adapter, "training.max_steps": 4, "training.save_steps": 2})
    trains_as_one_worker(sharded, 2)
    for run in ("run", "alone"):
        assert moro(f"export runs/{run} from-{run} --step 2 --merge").code == 0
    assert len(list(shop.folder.glob("from-run/*.safetensors"))) == 3
    in_parts, whole = (transformers.AutoModelForCausalLM.from_pretrained(f"from-{run}") for run in ("run", "alone"))
    torch.testing.assert_close(in_parts.state_dict(), whole.state_dict(), rtol=0, atol=1e-5)


def test_workers_that_come_and_go_cost_no_step_and_leave_no_model_behind(sharded):
    sharded.configure(ALL_WEIGHTS | {"training.save_steps": 1000})
    sharded.launch(2, spares=1)
    sharded.begins_with(training=2, spares=1)
    pids, run = sharded.pids, sharded.run
    first_model = weakref.ref(sharded.loaded[pids[1]].recipe.task._model.module)
    assert "leaves after step" in run.command("drain", "0")["message"]
    sharded.until(lambda: sharded.pids.get(0) not in (None, pids[0]))
    sharded.trains_with(2)
    assert run.command("drain", "0")["status"] == "applied"
    sharded.trains_with(1)
    unfreeze()  # the real one, which the tests otherwise switch off
    gc.collect()
    assert first_model() is None
    sharded.assert_no_step_was_redone()
    sharded.stop_and_compare()


def test_a_shortage_of_memory_at_a_later_load_calls_for_a_new_process_and_ends_no_run(sharded, monkeypatch):
    sharded.launch(2)
    sharded.begins_with(training=2)
    monkeypatch.setattr("moro_core.recipes.model.find_quirks", lambda *_: torch.empty(2**50))
    sharded.run.command("drain", "1")
    assert sharded.exit_codes() == {ExitCode.RETIRED, ExitCode.RESTART}
    assert not sharded.run.events("finished")


def test_a_pause_and_a_stop_save_every_shard(sharded):
    sharded.configure(ALL_WEIGHTS | {"training.save_steps": 1000})
    sharded.launch(2)
    sharded.trains_with(2)
    with sharded.paused():
        sharded.until(lambda: sharded.run.state.step in sharded.run.checkpoints)
    sharded.trains_with(2)
    sharded.end()
    assert sharded.run.column("finished", "status") == ["stopped"]
    assert sharded.run.checkpoints[-1] == sharded.run.state.step


def test_half_precision_copies_of_the_weights_do_not_add_up_in_a_pass():
    layers, rows = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))), torch.randn(2, 64)

    def kept_bytes_and_gradients(context):
        with (
            torch.profiler.profile(profile_memory=True) as profile,
            context,
            torch.autocast("cpu", cache_enabled=False),
        ):
            loss = layers(rows).float().square().sum()
        kept = sum(each.self_cpu_memory_usage for each in profile.key_averages())
        return kept, torch.autograd.grad(loss, list(layers.parameters()))

    plain, plain_gradients = kept_bytes_and_gradients(nullcontext())
    kept, gradients = kept_bytes_and_gradients(sharding.without_saved_casts())
    assert kept < 64 * 64 * 2 < plain
    assert all(map(torch.equal, gradients, plain_gradients))
