"""The trainer's CUDA code, run on fake tensors. This shows what is launched, and nothing of its results or its time."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    bool(torch.version.cuda or not shutil.which("g++") or not find_spec("liger_kernel")),
    reason="needs a CPU build of PyTorch, g++ and liger-kernel",
)

# No width of the model is as large as a row, and the targets are more than one chunk of the loss.
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL = {"layers": 2, "shape": SHAPE, "lengths": [1500, 1000, 900]}
LONGER_THAN_ANY_WIDTH, VOCABULARY, LOGITS_IN_A_CHUNK = 400, 49152, 2**26
VARIANTS = {
    f"{precision}, {mode}": {"precision": precision, "checkpointing": mode, "prefix": 1100}
    for precision in ("bf16", "fp16")
    for mode in ("off", "on", "offload")
} | {
    "tiles": {"checkpointing": "tiles", "lengths": [3000]},
    "chunks": {"checkpointing": "chunks", "lengths": [3000]},
    "chunks on a T4": {"checkpointing": "chunks", "lengths": [3000], "capability": [7, 5], "precision": "fp16"},
    "a long prefix": {"prefix": 2000},
    "no Liger, bf16": {"with_liger": False},
    "no Liger, fp16": {"with_liger": False, "precision": "fp16", "checkpointing": "on"},
    "a T4": {"capability": [7, 5], "precision": "fp16", "prefix": 1100},
    "a T4, short rows": {"capability": [7, 5], "precision": "fp16", "prefix": 1100, "lengths": [380, 300, 200]},
    "fp32": {"precision": "fp32"},
    "QLoRA": {"settings": {"model.quantization": "nf4"}},
    "all weights": {"settings": {"adapter.type": "none"}, "prefix": 1100},
    "dropout": {"settings": {"adapter.dropout": 0.1}},
    "several micro-batches": {"settings": {"training.batch_size": 1}},
}
CASES = {name: SMALL | case for name, case in VARIANTS.items()} | {
    "default": {},
    "two layers": SMALL | {"builds_kernels": True},
    "three layers": SMALL | {"layers": 3},
    "three layers, no Liger": SMALL | {"layers": 3, "with_liger": False},
    "a T4 without fast paths": SMALL
    | {"capability": [7, 5], "precision": "fp16", "lengths": [900], "settings": {"training.fast_paths": False}},
}


def is_square_in_the_tokens(shape):
    return sum(LONGER_THAN_ANY_WIDTH < size != VOCABULARY for size in shape) > 1


def test_what_a_step_asks_of_a_gpu():
    """One process runs all cases, since it takes a while to start."""
    command = [sys.executable, "-m", "tests.cuda", json.dumps(list(CASES.values()))]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    steps = dict(zip(CASES, json.loads(result.stdout), strict=True))

    for name in VARIANTS:
        step = steps[name]
        assert step["waits_in_a_micro_batch"] == 0, name
        assert not list(filter(is_square_in_the_tokens, step["shapes"])), name
        logits = [shape[0] * VOCABULARY for shape in step["shapes"] if shape[-1:] == [VOCABULARY] and shape[0] > 256]
        assert max(logits) <= LOGITS_IN_A_CHUNK, name
    assert [1, 4, 900, 900] not in steps["a T4 without fast paths"]["shapes"], "a matrix for each head"

    assert (steps["default"]["micro_batches"], steps["several micro-batches"]["micro_batches"]) == (1, 3)
    assert steps["default"]["launches"] < 2500 and steps["default"]["waits_to_check_the_gradient"] == 1
    assert steps["three layers"]["launches"] - steps["two layers"]["launches"] <= 95
    assert steps["three layers, no Liger"]["launches"] - steps["no Liger, bf16"]["launches"] <= 155
    assert steps["three layers"]["operators"]["cast"] == steps["two layers"]["operators"]["cast"]

    fused = {"_rms_norm_backward_kernel", "_triton_rope", "_swiglu_backward_kernel", "liger_cross_entropy_kernel"}
    for name in ("bf16, off", "fp16, on", "a T4", "fp32", "QLoRA", "all weights", "dropout"):
        assert fused <= steps[name]["operators"].keys(), name
    assert steps["bf16, off"]["operators"]["embedding"] == 2, "the prefix and its rows"
    assert "_varlen_attn" in steps["bf16, off"]["operators"] and "_varlen_attn" not in steps["a T4"]["operators"]
