"""One training step on the fake card, through the trainer's own planning, attempt and optimizer."""

import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import torch
import transformers

from moro_core.checkpoints.tensors import are_finite
from moro_core.config.resolve import validate_alone
from moro_core.config.sources import from_mapping
from moro_core.data.samples import Sample
from moro_core.device.choice import DTYPES
from moro_core.engine.attempt import Attempt
from moro_core.healing.ladder import Ladder
from moro_core.model import fast, quantization
from moro_core.model.adapter import with_adapter
from moro_core.model.attention import keep_sdpa_off_its_quadratic_kernel
from moro_core.model.language_model import LanguageModel
from moro_core.model.offloading import Offloader
from moro_core.model.rungs import ExactRungs
from moro_core.model.source import frozen_dtype
from moro_core.recipes.adamw import AdamWState
from moro_core.recipes.sft import SftTask
from tests.cuda.card import DEVICE, Card

SMOLLM2_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "vocab_size": 49152}


@dataclass
class Case:
    """By default, a default step: 16 rows of 4,000 tokens in all, in SmolLM2-1.7B's shape, on an A100."""

    layers: int = 24
    shape: dict = field(default_factory=dict)
    lengths: tuple = (400, 280, 200, 120) * 4
    prefix: int = 0
    precision: str = "bf16"
    capability: tuple = (8, 0)
    checkpointing: str = "off"
    with_liger: bool = True
    builds_kernels: bool = False
    settings: dict = field(default_factory=dict)


def count_a_step(case):
    """The probe compares values, so each fast path is on without it."""
    settings, dtype = validate_alone(from_mapping(case.settings, "the case")), DTYPES[case.precision]
    config = transformers.LlamaConfig(num_hidden_layers=case.layers, **SMOLLM2_1_7B | case.shape)
    module = _module(config, settings, dtype)
    keep_sdpa_off_its_quadratic_kernel()
    with Card(tuple(case.capability), builds_kernels=case.builds_kernels).plugged_in() as card, ExitStack() as undo:
        card.take(module)
        model = LanguageModel(module, DEVICE, dtype, lambda: None)
        with patch("moro_core.model.fast.paths.find_spec", return_value=case.with_liger):
            paths = fast.candidates(model, settings, "cuda")[0] if settings.training.fast_paths else []
        fast.switch_on(paths, undo)
        state = AdamWState(model.trainable(), settings.training, scales_loss=False)
        task, rows = _task(model, settings, case)
        plan = _plan(task, rows, case)
        memory, offloader = Mock(ran_out=lambda _: False, device=DEVICE), Offloader(print, may_use_ram=True)
        rungs = ExactRungs(model.inner, model.checkpointing, memory, dtype, offloader, lambda: None, None)
        card.calls.clear()
        Attempt(1, task, rungs, memory, Mock(), lambda: None, state=state).run(rows, plan)
        assert all(weight.grad.shape == weight.shape for weight in state.weights.values())
        attempt = card.calls.copy()
        state.update(1e-4, state.gradient_norm())
        step = card.calls.copy()
        are_finite(state.gradients())
    last_launch = max(at for at, call in enumerate(attempt) if call.launches)
    return {
        "paths": [path.name for path in paths],
        "micro_batches": len(plan.micro_batches),
        "launches": sum(call.launches for call in step),
        "waits_to_check_the_gradient": sum(call.name == "wait" for call in card.calls[len(step) :]),
        "waits_in_a_micro_batch": sum(call.name == "wait" for call in attempt[:last_launch]),
        "operators": Counter(call.name for call in attempt),
        "shapes": sorted({shape for call in attempt for shape in call.shapes}),
    }


def _module(config, settings, dtype):
    models = transformers.AutoModelForCausalLM
    if settings.model.quantization == "none":
        with torch.device("meta"):
            return with_adapter(models.from_config(config, dtype=frozen_dtype(settings, dtype)), settings)
    quantization.import_bitsandbytes()
    with tempfile.TemporaryDirectory() as folder:  # only real values can be quantized
        models.from_config(config).save_pretrained(folder)
        options = {"quantization_config": quantization.loading_config("nf4", dtype), "device_map": "cpu"}
        return with_adapter(models.from_pretrained(folder, dtype=dtype, use_kernels=False, **options), settings)


def _task(model, settings, case):
    chance, samples = np.random.default_rng(0), []
    for index, length in enumerate(case.lengths):
        ids = np.concatenate([np.arange(case.prefix), chance.integers(1000, size=length)]).astype(np.int32)
        samples.append(Sample(index, ids, np.arange(len(ids)) >= case.prefix + length // 2))
    corpus = SimpleNamespace(sample=samples.__getitem__, length_at=lambda _: 0)
    task = SftTask(SimpleNamespace(model=model), corpus, None, settings, None)
    task.begin_attempt = lambda *_: None  # there is no generator to seed
    return task, samples


def _plan(task, rows, case):
    limits = task.batch(1, range(len(rows)), {}).limits
    plan = Ladder(["off"], case.layers).plan([len(row) for row in rows], limits, limits.batch_size, {})
    level_3 = {"checkpointing": case.checkpointing, "layers": 0 if case.checkpointing == "off" else case.layers}
    return replace(plan, micro_batches=[replace(each, **level_3) for each in plan.micro_batches])
