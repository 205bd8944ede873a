"""Scripts that run on several ranks. Each scenario asserts for itself, and one launch goes through many."""

import os
import signal
import sys
import threading
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import accelerate
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from moro_core import healed_steps
from moro_core.device.ram import Ram
from moro_core.integrations import trainer
from moro_core.integrations.model import local_part
from tests.support.models import build_model
from tests.support.preferences import pairs
from tests.support.scripts import (
    UsersScript,
    WithSFTTrainer,
    WithTrainer,
    assert_same,
    not_finite_once,
    once_at,
    out_of_memory,
    too_large,
)
from tests.support.workshop import Record

RANK = int(os.environ.get("RANK", "0"))
ON_GLOO = {"ddp_backend": "gloo"}
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function.__name__)
    return function


def record_of(name):
    dist.barrier()  # rank 0 may still be writing
    return Record(Path(name))


def on_rank(rank, function):
    return function if rank == RANK else None


def whole_weights(script):
    return {name: each.full_tensor() for name, each in script.model.state_dict().items()}


class Loop(UsersScript):
    """A plain loop with DDP, whose data is jittered by each rank's own random numbers."""

    def __init__(self, name, *, steps_per_epoch=6, **options):
        super().__init__(Path(name), **options)
        self.samples = steps_per_epoch * 8 * dist.get_world_size()

    def wrapped(self, **options):
        return DistributedDataParallel(self.model, **options)

    def optimizer_for(self, weights, lr):
        return torch.optim.SGD(weights, lr=lr, momentum=0.9)

    def train(self, *, middle=nn.Identity, body=None, poisoned=None, lr=0.02, loss=None, wrap=None, **keywords):
        torch.manual_seed(0)
        points = torch.randn(self.samples, 6)
        labels = points[:, :3].argmax(1)
        self.model = nn.Sequential(nn.Linear(6, 16), middle(), nn.ReLU(), nn.Linear(16, 3))
        self.watch(self.model[0], len)
        model = self.wrapped(**wrap or {})
        self.optimizer = optimizer = self.optimizer_for(model.parameters(), lr)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9], 0.5)
        data = TensorDataset(points, labels)
        sampler = DistributedSampler(data)
        if poisoned is not None:
            points[list(sampler)[poisoned]] = torch.nan
        torch.manual_seed(RANK)

        def collate(rows):
            x, y = torch.utils.data.default_collate(rows)
            return x + torch.randn_like(x) / 10, y

        def loss_of(batch):
            return (loss or nn.functional.cross_entropy)(model(batch[0]), batch[1])

        loader = DataLoader(data, 8, sampler=sampler, collate_fn=collate)
        if self.heals:
            keywords |= {"epochs": 2, "run_dir": self.run.path, "also": [scheduler]} | self.options
            for done in healed_steps(model, optimizer, loader, loss_of, **keywords):
                scheduler.step()
                self.step = done.step
                if body:
                    body(self)
            return self
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad()
                loss_of(batch).backward()
                optimizer.step()
                scheduler.step()
                if body:
                    body(self)
        return self


class ShardedLoop(Loop):
    """The same loop under FSDP2. Its last layer does not divide evenly among two ranks."""

    weights = property(whole_weights)

    def wrapped(self, **options):
        self.model.unused = nn.Parameter(torch.ones(1))
        for module in (self.model[0], self.model[1], self.model):
            fully_shard(module, **options)
        return self.model

    def optimizer_for(self, weights, lr):
        return torch.optim.AdamW(weights, lr=lr, eps=1e-4)  # or it would magnify the rounding of a tiny gradient

    def train(self, **choices):
        return super().train(**{"middle": lambda: nn.Sequential(nn.Tanh(), nn.Linear(16, 16))} | choices)


class ShardedTrainer(WithTrainer):
    """A Trainer with `fsdp`. accelerate shards only on GPUs, so it is told that these CPUs are some."""

    weights = property(whole_weights)

    def train(self, *, args, **choices):
        plain = accelerate.state.AcceleratorState.__init__

        def as_on_gpus(*arguments, **keywords):
            accelerate.PartialState._shared_state["distributed_type"] = accelerate.DistributedType.MULTI_GPU
            plain(*arguments, **keywords)

        sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
        with patch.object(accelerate.state.AcceleratorState, "__init__", as_on_gpus), patch.dict(os.environ):
            self.build(args=ON_GLOO | sharding | args, **choices)
        self.trainer.train()
        return self


def unwrapped_loop(**choices):
    return Loop("unwrapped", heals=False).train(**choices)


def without_waiting():
    return patch("moro_core.engine.oom.RetryOnOom._wait_for_memory")


def exit_code_of(train):
    with pytest.raises(SystemExit) as ending:
        train()
    return ending.value.code


@scenario
def a_loop_heals_an_oom_on_the_rank_that_has_it():
    healed = Loop("oom", fault=on_rank(1, too_large(2, phase="backward"))).train()
    assert_same(healed, unwrapped_loop(), 1e-6)
    run = record_of("oom")
    assert (run.levels, set(run.column("heal", "rank")), set(run.column("step", "tokens"))) == ({1, 2}, {1}, {16})
    assert "Worker 1: Level 2" in run.log and run.finished["status"] == "done"


@scenario
def all_ranks_roll_back_with_their_own_random_state_and_buffers():
    def middle():
        return nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.2))

    for name, wrap in (("shared", {}), ("own", {"broadcast_buffers": False})):
        script = Loop(name, fault=on_rank(1, not_finite_once(9)), save_steps=4, certify_after=1, lr_backoff=1.0)
        healed, unwrapped = script.train(middle=middle, wrap=wrap), unwrapped_loop(middle=middle, wrap=wrap)
        for buffer in () if wrap else unwrapped.model.buffers():  # as DDP's next forward would
            dist.broadcast(buffer, 0)
        assert_same(healed, unwrapped, 1e-6)
        assert record_of(name).column("rollback", "to_step") == [4]


@scenario
def a_sample_that_is_not_finite_is_skipped_on_its_rank():
    Loop("poisoned").train(poisoned=on_rank(1, 18), max_steps=6)
    [entry] = record_of("poisoned").ledger
    assert (entry["action"], entry["file"], entry["line"]) == ("skip", "step 3 of rank 1", 3)


@scenario
def a_ruinous_learning_rate_is_cut_for_all():
    weight = Loop("ruinous").train(lr=300.0).model[0].weight.detach()
    dist.broadcast(of_rank_0 := weight.clone(), 0)
    state = record_of("ruinous").state
    assert torch.equal(weight, of_rank_0) and state.lr_scale < 0.1 and state.loss < 1.5


@scenario
def an_update_that_fails_on_one_rank_is_undone_on_all():
    def fail_once(script):
        hook = script.optimizer.register_step_post_hook(lambda *_: (hook.remove(), out_of_memory()))

    assert_same(Loop("update").train(body=on_rank(1, once_at(3, fail_once))), unwrapped_loop(), 1e-6)
    assert (record_of("update").column("rollback", "cause"), record_of("update").column("oom", "rank")) == (
        ["oom"],
        [1],
    )


@scenario
def an_overflow_on_one_rank_lowers_the_scale_of_all():
    def overflow(script, _, output):
        if script.step == 2 and scaler.get_scale() == 1024 and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.inf)

    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    assert_same(Loop("fp16", fault=on_rank(1, overflow)).train(scaler=scaler), unwrapped_loop(), 1e-6)
    assert scaler.get_scale() == 512


@scenario
def commands_and_signals_reach_all_ranks_at_one_step():
    def steer(script):
        if RANK == 0 and script.step == 3 and not script.run.events("rollback"):
            script.send("rollback")
        if RANK == 0 and script.step == 5:
            script.send("pause")
        if RANK == 1 and script.step == 5:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()

    script = Loop("steered")
    assert (exit_code_of(lambda: script.train(body=steer)), script.step) == (75, 5)
    stop = on_rank(0, once_at(8, lambda script: script.send("stop")))
    assert (exit_code_of(lambda: script.train(body=stop)), script.step) == (75, 8)
    assert_same(script.train(), unwrapped_loop(), 1e-6)
    run = record_of("steered")
    assert (run.column("ready", "step"), run.column("rollback", "cause")) == ([0, 5, 8], ["command"])


@scenario
def an_error_on_one_rank_ends_the_others():
    def fail(script, *_):
        if script.step == 3:
            raise ValueError("a bug")

    for rank in (0, 1):
        for name, in_the_loss, in_the_body in (("loss", fail, None), ("body", None, fail)):
            with pytest.raises(ValueError if rank == RANK else SystemExit):
                Loop(f"{name}{rank}", fault=on_rank(rank, in_the_loss)).train(body=on_rank(rank, in_the_body))
    assert "Rank 1: ValueError: a bug" in record_of("loss1").log and record_of("loss1").checkpoints == [0, 3]
    assert "Another rank has died or left" in record_of("body1").log
    assert all(record_of(name).finished["restartable"] for name in ("loss0", "loss1", "body1"))
    with without_waiting():
        assert exit_code_of(Loop("unfit", fault=on_rank(1, too_large(0))).train) == 3


@scenario
def a_loss_that_communicates_is_never_run_by_one_rank():
    def loss(logits, labels):
        dist.all_reduce(mean := logits.detach().mean(0) / 2)
        return nn.functional.cross_entropy(logits - mean, labels)

    healed = Loop("coupled", fault=on_rank(1, not_finite_once(5)), lr_backoff=1.0).train(loss=loss)
    assert_same(healed, unwrapped_loop(loss=loss), 1e-6)
    run = record_of("coupled")
    assert (len(run.events("rollback")), run.log.count("calls a collective")) == (1, 1)
    for kind, lr in ((Loop, 300.0), (ShardedLoop, 30.0)):
        kind(f"coupled-{lr}").train(loss=loss, lr=lr, max_steps=2)
        state = record_of(f"coupled-{lr}").state
        assert state.lr_scale < 0.1 and state.loss < 1.5


@scenario
def a_trainer_heals_and_rolls_back_with_unequal_token_counts():
    def fault(script, size, output):
        return (too_large(100, steps=[2, 3]) if RANK else not_finite_once(4))(script, size, output)

    for averages in (True, False):
        args = ON_GLOO | {"average_tokens_across_devices": averages, "max_steps": 4, "eval_strategy": "steps"}
        args |= {"eval_steps": 2, "save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
        unwrapped = WithTrainer(Path(f"unwrapped{averages}"), heals=False).train(args=args)
        healed = WithTrainer(Path(f"trainer{averages}"), fault=fault, certify_after=1, lr_backoff=1.0).train(args=args)
        assert_same(healed, unwrapped, 1e-5)
        for key in ("loss", "eval_loss", "grad_norm"):
            assert healed.logged(key) == pytest.approx(unwrapped.logged(key), abs=1e-3), key
        run = record_of(f"trainer{averages}")
        assert (run.levels, run.column("rollback", "to_step")) == ({1, 2, 5}, [2])
        assert "Worker 1: Level 2: Micro-batch 8 -> 4" in run.log and "(evaluation only)" in run.log


@scenario
def an_evaluation_batch_that_one_rank_cannot_fit_is_left_out_by_all():
    def fault(script, *_):
        if script.step == 2:
            out_of_memory()

    args = ON_GLOO | {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "remove_unused_columns": False}
    script = WithTrainer(Path("left-out"), fault=on_rank(1, fault), exact_rungs=False)
    with without_waiting():
        script.train(args=args)
    assert "Worker 1: Evaluation batch 1 does not fit" in record_of("left-out").log


@scenario
def trl_trains_and_logs_as_without_moro():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def sft(name, **options):
        return WithSFTTrainer(Path(name), **options).train(args=ON_GLOO | {"max_steps": 3})

    def dpo(name, **options):
        script, rows = WithTrainer(Path(name), **options), datasets.Dataset.from_list(pairs(32))
        script.arguments, script.data = trl.DPOConfig, lambda _: {"train_dataset": rows, "eval_dataset": rows.take(8)}
        args = {"max_steps": 3, "gradient_accumulation_steps": 1, "gradient_checkpointing": False}
        args |= {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 4}
        return script.train(kind=trl.DPOTrainer, args=ON_GLOO | args, ref_model=build_model())

    for train in (sft, dpo):
        healed = train(train.__name__, fault=on_rank(1, too_large(100)))
        unwrapped = train("unwrapped", heals=False)
        assert_same(healed, unwrapped, 1e-5)
        for key in ("loss", "num_tokens", "rewards/margins", "eval_loss", "eval_rewards/margins"):
            assert healed.logged(key) == pytest.approx(unwrapped.logged(key), abs=1e-4), key
        assert record_of(train.__name__).levels == {1, 2}


@scenario
def grpo_writes_the_same_texts_and_rolls_back_if_one_rank_cannot_sample():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def train(name, **options):
        def letters(completions, **_):
            return [float(sum(map(str.isalpha, text))) for text in completions]

        script, rows = WithTrainer(Path(name), **options), [{"prompt": each["prompt"]} for each in pairs(8)]
        script.arguments, script.data = trl.GRPOConfig, lambda _: {"train_dataset": datasets.Dataset.from_list(rows)}
        args = {"max_steps": 3, "gradient_accumulation_steps": 1, "gradient_checkpointing": False}
        args |= {"num_generations": 4, "max_completion_length": 4}
        return script.train(kind=trl.GRPOTrainer, args=ON_GLOO | args, reward_funcs=letters)

    def fault(script, size, output):
        return too_large(50, steps=[2])(script, size, output) or not_finite_once(3)(script, size, output)

    healed, unwrapped = train("grpo", fault=on_rank(1, fault), lr_backoff=1.0), train("unwrapped", heals=False)
    assert_same(healed, unwrapped, 1e-5)
    assert healed.logged("reward") == unwrapped.logged("reward") and record_of("grpo").levels == {1, 2, 5}


@scenario
def a_loop_that_accelerate_has_prepared_rolls_back():
    def train(script):
        accelerator = accelerate.Accelerator(cpu=True)
        torch.manual_seed(0)
        script.model, points = nn.Linear(4, 1), torch.randn(24, 4)
        script.watch(script.model, len)
        optimizer, loader = torch.optim.AdamW(script.model.parameters()), DataLoader(points, 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(script.model, optimizer, loader)

        def loss_of(batch):
            return model(batch).square().mean()

        if script.heals:
            for done in healed_steps(model, optimizer, loader, loss_of, epochs=3, run_dir="prepared", **script.options):
                script.step = done.step
            return script
        for batch in chain(loader, loader, loader):
            optimizer.zero_grad()
            accelerator.backward(loss_of(batch))
            optimizer.step()
        return script

    options = {"save_steps": 4, "certify_after": 1, "lr_backoff": 1.0}
    healed = train(UsersScript(Path("prepared"), fault=on_rank(1, not_finite_once(8)), **options))
    assert_same(healed, train(UsersScript(Path("unwrapped"), heals=False)))
    assert record_of("prepared").column("rollback", "to_step") == [4]


@scenario
def an_overflow_in_a_trainer_halves_the_scale_once():
    def overflow(script, _, output):
        if script.step == 1 and scaler.get_scale() == 1024 and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.inf)

    args, scaler = ON_GLOO | {"max_steps": 3}, torch.amp.GradScaler("cpu", init_scale=1024)
    script = WithTrainer(Path("trainer-fp16"), fault=on_rank(1, overflow)).build(args=args)
    accelerator = script.trainer.accelerator  # it uses fp16 only on a GPU
    accelerator.scaler = scaler
    with patch.object(accelerator, "unscale_gradients", lambda: scaler.unscale_(script.trainer.optimizer.optimizer)):
        script.trainer.train()
    assert_same(script, WithTrainer(Path("unwrapped"), heals=False).train(args=args), 1e-6)
    assert scaler.get_scale() == 512


@scenario
def a_sharded_loop_heals_an_oom_in_any_pass_of_any_rank():
    unwrapped = ShardedLoop("unwrapped", steps_per_epoch=1, heals=False).train()
    faults = {
        "forward": (None, too_large(4, steps=[2])),
        "backward": (too_large(4, phase="backward", steps=[2]), None),
        "both": (too_large(4, steps=[2]), too_large(2, phase="backward", steps=[2])),
    }
    for name, of_each_rank in faults.items():
        assert_same(ShardedLoop(name, steps_per_epoch=1, fault=of_each_rank[RANK]).train(), unwrapped, 1e-5)
        run = record_of(name)
        assert run.levels == {1, 2}
        assert set(run.column("heal", "rank")) == {rank for rank, fault in enumerate(of_each_rank) if fault}


@scenario
def a_sharded_loop_rolls_back_stops_and_resumes():
    options = {"steps_per_epoch": 3, "save_steps": 2, "certify_after": 1, "lr_backoff": 1.0}
    script = ShardedLoop("resumed", fault=on_rank(1, not_finite_once(4)), **options)
    stop = on_rank(0, once_at(5, lambda script: script.send("stop")))
    assert exit_code_of(lambda: script.train(body=stop)) == 75
    assert_same(script.train(), ShardedLoop("unwrapped", steps_per_epoch=3, heals=False).train())
    run = record_of("resumed")
    assert (run.column("rollback", "to_step"), run.column("ready", "step")) == ([2], [0, 5])


@scenario
def a_sharded_loop_skips_a_bad_sample_and_cuts_a_ruinous_learning_rate():
    ShardedLoop("sharded-poisoned").train(poisoned=on_rank(1, 10), max_steps=2)
    assert [(each["file"], each["line"]) for each in record_of("sharded-poisoned").ledger] == [("step 2 of rank 1", 3)]
    ShardedLoop("sharded-ruinous").train(lr=30.0, max_grad_norm=1.0, max_steps=2)
    state = record_of("sharded-ruinous").state
    assert state.lr_scale < 0.1 and state.loss < 1.5


@scenario
def a_sharded_loop_ends_on_all_ranks_if_one_gives_up():
    def middle():  # it rules out a split, whose trials would take long
        return nn.BatchNorm1d(16)

    script = ShardedLoop("sharded-unfit", fault=on_rank(1, too_large(0)))
    with without_waiting():
        assert exit_code_of(lambda: script.train(middle=middle)) == 3
    run = record_of("sharded-unfit")
    assert "Rank 1: Step 3 does not fit" in run.log and run.checkpoints == [0, 2]


@scenario
def a_sharded_trainer_heals_and_rolls_back():
    def fault(script, size, output):
        if RANK == 0:
            return not_finite_once(4)(script, size, output)
        if script.step == 1 and torch.is_grad_enabled() and not script.model.model.layers[0].gradient_checkpointing:
            out_of_memory()
        return None

    args = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    args |= {"per_device_train_batch_size": 2}
    unwrapped = ShardedTrainer(Path("unwrapped-fsdp"), heals=False).train(args=args)
    healed = ShardedTrainer(Path("fsdp"), fault=fault, certify_after=1, lr_backoff=1.0).train(args=args)
    assert_same(healed, unwrapped, 1e-5)
    for key in ("loss", "eval_loss", "grad_norm"):
        assert healed.logged(key) == pytest.approx(unwrapped.logged(key), abs=1e-3), key
    run = record_of("fsdp")
    assert ({1, 3, 5} <= run.levels, run.column("rollback", "to_step")) == (True, [2])


@scenario
def trl_gathers_the_output_layer_itself_and_still_splits():
    class Sharded(ShardedTrainer, WithSFTTrainer):
        pass

    args = {"max_steps": 2, "gradient_accumulation_steps": 1}
    healed = Sharded(Path("fsdp-trl"), fault=on_rank(1, too_large(100, steps=[2]))).train(args=args)
    assert_same(healed, Sharded(Path("unwrapped"), heals=False).train(args=args), 1e-5)
    assert record_of("fsdp-trl").levels == {1, 2}


def killed_at_step_7_and_stopped_at_8():
    def body(script):
        if RANK == 1 and script.step == 7 and not script.run.events("restart"):
            os.kill(os.getpid(), signal.SIGKILL)
        if RANK == 0 and script.step == 8:
            script.send("stop")

    Loop("killed", save_steps=3).train(body=body)


@scenario
def a_killed_job_resumes():
    assert_same(Loop("killed", save_steps=3).train(), unwrapped_loop(), 1e-6)
    assert record_of("killed").column("ready", "step") == [0, 6, 8]


@scenario
def a_rank_that_waits_for_a_neighbour_has_the_run_saved_first():
    real = psutil.virtual_memory

    def virtual_memory():
        is_there = waits == RANK and script.step == 3 and not script.run.events("checkpoint", step=3)
        return real()._replace(available=2**20) if is_there else real()

    def fault(*_):
        if virtual_memory().available == 2**20:
            out_of_memory()

    def middle():  # it rules out a split, whose trials would take long
        return nn.BatchNorm1d(16)

    for kind, waits in ((Loop, 0), (Loop, 1), (ShardedLoop, 1)):
        script = kind(f"{kind.__name__}-waits-{waits}", steps_per_epoch=2, fault=fault, max_wait_minutes=0.5)
        with patch.object(psutil, "virtual_memory", virtual_memory), patch.object(Ram, "_limits", lambda _: ()):
            script.train(middle=middle)
        unwrapped = kind("unwrapped", steps_per_epoch=2, heals=False).train(middle=middle)
        assert all(
            map(
                torch.allclose,
                map(local_part, script.model.parameters()),
                map(local_part, unwrapped.model.parameters()),
            )
        )
        assert [each["rank"] for each in record_of(script.run.path).events("finding", kind="neighbour")] == [waits]


@scenario
def a_sharded_loop_that_is_left_has_every_shard_checked():
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in healed_steps(model, optimizer, torch.ones(3, 4, 2), lambda x: model(x).mean(), run_dir="left"):
        if RANK == 1:
            local_part(model.weight).fill_(torch.nan)
        break
    assert record_of("left").state.damage


@scenario
def a_rank_without_a_target_still_joins_a_loss_that_communicates():
    def train(script):
        model = script.model = build_model()
        wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.05)
        ids = torch.arange(3, 19).view(2, 8) + RANK
        batches = [
            {"input_ids": ids, "labels": ids.where(torch.tensor((step, RANK) != (1, 1)), -100)} for step in range(3)
        ]

        def loss_of(batch):
            dist.all_reduce(count := (batch["labels"] != -100).sum())
            return wrapped(**batch, num_items_in_batch=count).loss

        if script.heals:
            list(healed_steps(wrapped, optimizer, batches, loss_of, run_dir=script.run.path))
            return script
        for batch in batches:
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
        return script

    assert_same(train(UsersScript(Path("no-target"))), train(UsersScript(Path("unwrapped"), heals=False)), 1e-6)


@scenario
def ranks_that_run_different_shards_are_told_so():
    model = nn.Sequential(*(fully_shard(nn.Linear(2, 2)) for _ in range(2)))
    model.forward = lambda x: model[RANK](x)
    optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=0.01)
    steps = healed_steps(model, optimizer, torch.ones(3, 4, 2), lambda x: model(x).mean(), run_dir="apart")
    assert exit_code_of(lambda: list(steps)) == 1
    end = record_of("apart").finished
    assert "different parts" in end["message"] and not end["restartable"]


@scenario
def a_monitored_trainer_reports_all_tokens_and_each_norm():
    unwrapped = WithTrainer(Path("unwrapped"), heals=False).train(
        args=ON_GLOO | {"include_num_input_tokens_seen": "non_padding"}
    )
    with patch.object(trainer, "obstacle_in", lambda *_, **__: "this Trainer"):
        pause = once_at(2, lambda script: RANK or script.send("pause"))
        script = WithTrainer(Path("monitored")).train(args=ON_GLOO | {"logging_steps": 5}, body=pause)
    run = record_of("monitored")
    assert_same(script, unwrapped)
    assert run.column("step", "grad_norm") == pytest.approx(unwrapped.logged("grad_norm"))
    assert run.losses == pytest.approx(unwrapped.logged("loss"), abs=1e-4)
    assert sum(run.column("step", "tokens")) == unwrapped.trainer.state.num_input_tokens_seen
    assert (run.column("command", "status"), run.log.count("only monitors this run")) == (["refused"], 1)


@scenario
def a_monitored_overflow_halves_the_scale_once_and_is_shown():
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(3, 4 + RANK, 2)
    batches[2] = torch.inf
    for _ in healed_steps(model, optimizer, batches, lambda x: model(x).mean(), run_dir="overflow", scaler=scaler):
        pass
    run = record_of("overflow")
    assert scaler.get_scale() == 512
    assert run.column("step", "tokens") == [9] * 3
    assert run.column("step", "no_grad_norm") == [None, None, "not finite"]
    assert "Loss: not finite | Gradient norm: not finite" in run.log


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[1:] or SCENARIOS:
        print(f"Rank {RANK} begins: {name}", file=sys.stderr, flush=True)
        globals()[name]()
