"""Scripts that run on two ranks. Each scenario asserts for itself, and one launch goes through many."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from moro_core import healed_steps
from moro_core.integrations import trainer
from tests.support.scripts import WithTrainer, assert_same, once_at
from tests.support.workshop import Record

RANK = int(os.environ.get("RANK", "0"))
ON_GLOO = {"ddp_backend": "gloo"}


def record_of(name):
    dist.barrier()  # rank 0 may still be writing
    return Record(Path(name))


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
    for name in sys.argv[1:]:
        globals()[name]()
        print(f"passed on rank {RANK}: {name}", flush=True)
