"""However a step is cut into micro-batches, its gradient is the one that the model gives by itself."""

import copy
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moro_core.config.settings import Settings
from moro_core.data.samples import Sample
from moro_core.model.adapter import with_adapter
from moro_core.model.fast import check, switch_on
from moro_core.model.language_model import LanguageModel
from tests.support.models import FAMILIES, build_model

PIECES, LAYERS = 4, 2


@cache
def models(family, adapter, fast):
    """moro's, and an untouched twin."""
    chosen = Settings(model={"name": family}, dataset={"source": "none"}, adapter={"type": adapter})
    module = with_adapter(build_model(family, **FAMILIES[family]), chosen)
    twin, model = copy.deepcopy(module), LanguageModel(module, torch.device("cpu"), torch.float32, lambda: None)
    if fast:
        switch_on(check(model, chosen, lambda _: False).sound, ExitStack())
    for name, weight in module.named_parameters():
        if "lora_B" in name:  # at zero, it would hide the other half's gradient
            torch.nn.init.normal_(weight, std=0.05)
    twin.load_state_dict(module.state_dict())
    return model, twin


@st.composite
def rows(draw):
    length = draw(st.integers(2, 80))
    ids = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 259, length, dtype=np.int32)
    return Sample(0, ids, np.arange(length) >= draw(st.integers(1, length - 1)))


def gradient_of(module):
    gradient = torch.cat([each.grad.flatten() for each in module.parameters() if each.requires_grad])
    module.zero_grad()
    return gradient


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("family", "adapter"), [("llama", "lora"), ("mistral", "none"), ("gpt2", "lora")])
@settings(max_examples=25)
@given(
    st.lists(st.tuples(rows(), st.integers(0, PIECES - 1)), min_size=1, max_size=8),
    st.tuples(*[st.integers(0, LAYERS)] * PIECES),
)
def test_any_split_gives_the_same_gradient(family, adapter, fast, placed, recomputed):
    model, twin = models(family, adapter, fast)
    targets = sum(row.target_tokens for row, _ in placed)
    for row, _ in placed:
        ids = torch.from_numpy(row.ids).long()[None]
        labels = ids.where(torch.from_numpy(row.targets), -100)
        (twin(input_ids=ids, labels=labels).loss * row.target_tokens / targets).backward()
    for place, layers in enumerate(recomputed):
        if micro_batch := sorted((row for row, at in placed if at == place), key=len, reverse=True):
            model.checkpointing.switch("on" if layers else "off", layers)
            (model.losses(micro_batch)[0] / targets).backward()
    ours, theirs = gradient_of(model.module), gradient_of(twin)
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
