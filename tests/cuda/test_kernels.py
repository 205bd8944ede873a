"""The results of Liger's kernels, from Triton's interpreter on the CPU, and what a kernel costs that fails to build."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from moro_core.model.fast import paths
from moro_core.model.fast.fused import Kernels
from tests.support.models import write_model
from tests.support.workshop import assert_same_gradients, text_of

pytest.importorskip("liger_kernel")

TRAIN_ON_THE_KERNELS = """
import sys
import numpy as np
import triton.language as tl
from liger_kernel.ops import rms_norm
from triton.runtime import interpreter
from moro_core.cli import main
from moro_core.model.fast import paths

# The interpreter lacks two things that the compiler has: CUDA's library of functions, and floats as tensors.
rms_norm.rsqrt, convert = lambda x: tl.rsqrt(x), interpreter._implicit_cvt
as_tensor = lambda value: tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)
interpreter._implicit_cvt = lambda value: as_tensor(value) if isinstance(value, float) else convert(value)

paths._has_liger = lambda *_: True
sys.argv = ["moro", "train"]
main()
"""


@pytest.fixture(autouse=True)
def _few_tokens(shop):
    shop.write([{"text": text_of(24) + text_of(2 + row, row)} for row in range(4)])
    model = write_model(shop.folder / "grouped", num_key_value_heads=1, initializer_range=0.2)
    shop.settings |= {"model.name": str(model), "training.max_steps": 2, "health.audit_share": 0}


def test_the_kernels_pass_the_check_and_give_the_plain_gradient(shop):
    """Triton reads the choice of its interpreter when it is imported."""
    pytest.importorskip("triton", "3.8", "older interpreters fail with today's numpy")
    fused = shop.config()
    settings = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", TRAIN_ON_THE_KERNELS], env=settings, check=True)
    assert "no fused kernel" not in fused.log
    assert_same_gradients(fused, shop.train({"training.fast_paths": False}, "slow"))


def test_the_activation_alone_gives_the_plain_gradient(shop, monkeypatch):
    """It is for layers without plain LoRA. PyTorch's operators stand in for the kernels."""
    monkeypatch.setattr(paths, "_has_liger", lambda *_: True)
    monkeypatch.setattr("moro_core.model.fast.liger.LigerKernels", Kernels)
    run = shop.train({"adapter.type": "none"})
    assert "activations have no" not in run.log
    assert_same_gradients(run, shop.train({"adapter.type": "none", "training.fast_paths": False}, "slow"))


def test_kernels_that_cannot_be_built_cost_a_notice_each_and_nothing_more(shop, monkeypatch):
    """Triton can build none for a tensor on the CPU."""
    monkeypatch.setattr(paths, "_has_liger", lambda *_: True)
    run = shop.train()
    assert run.log.count("no fused kernel (") == 4
    assert "computed by the model" not in run.log and "a loss of its own" not in run.log
    assert_same_gradients(run, shop.train({"training.fast_paths": False}, "slow"))
