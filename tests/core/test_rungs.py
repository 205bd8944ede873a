"""The exact rungs of level 3, each against the plain gradient of a real model."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from moro_core.config.resolve import validate_alone
from moro_core.config.settings import MemorySettings
from moro_core.data.samples import Sample
from moro_core.device.host import HostMemory
from moro_core.model import fast, long_rows, offloading, rungs, streaming
from moro_core.model.adapter import with_adapter
from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import LayerCheckpointing, layers_of
from moro_core.model.offloading import Offloader
from moro_core.run.rungs import EXACT_RUNGS
from tests.support.disk import small_disk
from tests.support.models import FAMILIES, build_model

CPU, SETTINGS = torch.device("cpu"), validate_alone([])
IDS = np.random.default_rng(0).integers(250, size=45).astype(np.int32)
ROW, OTHER_ROW = Sample(0, IDS, np.arange(45) > 20), Sample(1, np.r_[IDS[:20], IDS[:9]], np.arange(29) > 20)


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setitem(long_rows.FEWEST_TOKENS, "cpu", 8)


def rungs_of(inner, plain=None):
    offloader, memory = Offloader(pytest.fail, may_use_ram=False), HostMemory(MemorySettings())
    stream = streaming.LayerStream(inner, CPU, offloader)
    return rungs.ExactRungs(inner, plain or LayerCheckpointing(inner), memory, inner.dtype, offloader, list, stream)


def adapted(kind="llama", *, fast_paths=True, **shape):
    module = with_adapter(build_model(kind, num_hidden_layers=5, **FAMILIES.get(kind, {}) | shape), SETTINGS)
    for name, weight in module.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    model = LanguageModel(module, CPU, torch.float32, lambda: None)
    if fast_paths:
        fast.switch_on(fast.check(model, SETTINGS, lambda _: False).sound, ExitStack())
    return model, rungs_of(model.inner, model.checkpointing)


def gradient_of(model, rows=(ROW,)):
    model.losses(rows)[0].backward()
    return taken_gradient(model)


def taken_gradient(model):
    gradient = torch.cat([weight.grad.flatten() for weight in model.trainable().values()])
    model.module.zero_grad()
    return gradient


def assert_same(one, other):
    assert (one - other).norm() < 1e-5 * other.norm()


@pytest.mark.parametrize(("kind", "fast_paths"), [*((kind, True) for kind in FAMILIES), ("llama", False)])
def test_each_rung_gives_the_plain_gradient_and_the_plain_validation_loss(kind, fast_paths):
    model, switch = adapted(kind, fast_paths=fast_paths)
    plain, loss = [gradient_of(model, rows) for rows in ([ROW], [ROW, OTHER_ROW])], model.row_losses([ROW])
    passed_over = [rung for rung in EXACT_RUNGS if switch.objection_to(rung)]
    assert passed_over == ["chunks"] * (kind == "gemma2"), "only its attention, which caps its scores, is not sdpa"
    for rung in sorted(set(EXACT_RUNGS) - set(passed_over)):
        switch.switch(rung, switch.layers)
        assert_same(gradient_of(model), plain[0])
        assert_same(gradient_of(model, [ROW, OTHER_ROW]), plain[1])
        assert_same(model.row_losses([ROW]), loss)
    switch.switch("off", 0)
    assert torch.equal(gradient_of(model), plain[0])


@pytest.mark.parametrize(("rung", "widest"), [("offload", (45, 45)), ("tiles", (45, 8)), ("chunks", (8, 8))])
def test_a_rung_cuts_what_it_says(rung, widest):
    model, switch = adapted(fast_paths=False)
    layer, seen = layers_of(model.inner)[1], ([], [])
    for module, lengths in zip((layer.self_attn.q_proj, layer.mlp.up_proj), seen, strict=True):
        module.register_forward_pre_hook(lambda _, inputs, lengths=lengths: lengths.append(inputs[0].shape[1]))
    switch.switch(rung, switch.layers)
    gradient_of(model)
    assert tuple(map(max, seen)) == widest


@pytest.mark.parametrize("rung", EXACT_RUNGS)
def test_a_prefix_keeps_its_rung_while_its_rows_run_on_another(rung):
    model, switch = adapted()
    plain = gradient_of(model, [ROW, OTHER_ROW])
    switch.switch(rung, switch.layers)
    prefix = model.compute_prefix(ROW, 19)
    model.losses([prefix.followed_by(ROW)])[0].backward()
    switch.switch("off", 0)
    model.losses([prefix.followed_by(OTHER_ROW)])[0].backward()
    prefix.backward()
    assert_same(taken_gradient(model), plain)


@pytest.mark.parametrize("rung", ["offload", "tiles", "chunks"])
def test_with_dropout_the_gradient_is_that_of_the_loss_which_was_drawn(rung):
    model, ids = build_model("gpt2").double().train(), torch.tensor(IDS[None]).long()
    switch = rungs_of(model)  # which has to live on, or its patches go
    switch.switch(rung, 2)
    weight = model.transformer.h[0].attn.c_attn.weight
    direction = torch.randn_like(weight) * 1e-6

    def loss_after(shift):
        weight.data += shift
        torch.manual_seed(1)
        return torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])

    loss_after(0).backward()
    slope = (loss_after(direction) - loss_after(-2 * direction)).item() / 2
    assert "forward" in vars(model.transformer.h[0])
    assert (weight.grad * direction).sum().item() == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_that_looks_ahead_is_not_made_causal(dtype):
    model, ids = build_model(), torch.tensor(IDS[None]).long()
    allowed = torch.ones(1, 1, 45, 45).tril().bool()
    allowed[..., 5:12, 5:12] = True
    mask = allowed if dtype == torch.bool else torch.where(allowed, 0, torch.finfo(dtype).min)
    plain = model(ids, attention_mask=mask).logits
    switch = rungs_of(model)
    switch.switch("chunks", 2)
    assert_same(model(ids, attention_mask=mask).logits, plain)
    assert "forward" in vars(model.model.layers[0])


def test_a_balancing_loss_and_a_convolution_rule_rungs_out():
    assert rungs.known_objection_to("chunks", build_model("mixtral"), in_a_script=True), "TRL asks for it by keyword"
    _, mixture = adapted("mixtral", output_router_logits=True, fast_paths=False)
    assert [bool(mixture.objection_to(rung)) for rung in EXACT_RUNGS] == [False, True, True, False]
    shape = {"layer_types": ["conv", "full_attention", "conv", "conv", "full_attention"]}
    model, switch = adapted("lfm2", **shape)
    plain = gradient_of(model)
    assert [bool(switch.objection_to(rung)) for rung in EXACT_RUNGS] == [False, False, True, False]
    switch.switch("streaming", switch.layers)
    assert_same(gradient_of(model), plain)


def test_the_check_finds_a_fault_that_is_not_known_and_leaves_no_trace():
    model, switch = adapted(fast_paths=False)
    block = layers_of(model.inner)[2].mlp
    block.up_proj.register_forward_hook(lambda _layer, _inputs, output: output.cumsum(1))
    model.losses([ROW])[0].backward()
    before = [weight.grad.clone() for weight in model.trainable().values()]
    assert switch.objection_to("offload") is None
    assert all("differs" in switch.objection_to(rung) for rung in ("tiles", "chunks"))
    assert model.inner.training and all(map(torch.equal, before, (each.grad for each in model.trainable().values())))


@pytest.mark.parametrize("mode", ["off", "on", "chunks"])
def test_layers_that_are_copied_in_as_on_a_gpu_are_never_more_than_two(monkeypatch, mode):
    """The CPU's streams do nothing, so this shows the storage's handling, and not the order on a card."""
    layers, most_in = [], []

    def copied(homes, _offloader):
        layers.append(streaming._Copied(homes, CPU))
        return layers[-1]

    def count(*_):
        most_in.append(sum(any(slot.untyped_storage().nbytes() for slot in each._slots.values()) for each in layers))

    monkeypatch.setattr(streaming, "_Mapped", copied)
    model, switch = adapted(fast_paths=False)
    plain, stream = gradient_of(model), streaming.LayerStream(model.inner, CPU, Offloader(print, may_use_ram=False))
    stream.stream(4)
    for layer in layers_of(model.inner):
        layer.mlp.register_forward_hook(count)
    switch.switch(mode, 0 if mode == "off" else 5)
    for _ in range(2):
        assert_same(gradient_of(model), plain)
    assert (len(layers), max(most_in)) == (4, 2)
    stream.stream(0)
    assert_same(gradient_of(model), plain)


def files_mapped_from(folder):
    return sum(str(folder) in line for line in Path("/proc/self/maps").read_text().splitlines())


def test_a_file_has_no_name_and_goes_with_its_tensor(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    offloader, values = Offloader(pytest.fail, may_use_ram=False), torch.randn(300, 70).bfloat16().T
    on_disk = offloader.offload(values)
    offloader.release(on_disk)
    assert torch.equal(on_disk, values)
    assert (list(offloader.folder.iterdir()), files_mapped_from(tmp_path)) == ([], 1)
    del on_disk
    assert files_mapped_from(tmp_path) == 0


def test_files_take_at_most_half_of_the_free_space(monkeypatch, tmp_path):
    monkeypatch.setattr(offloading, "_LEAST_FREE_DISK_MB", 1)
    with small_disk(tmp_path / "disk", 9) as disk:
        monkeypatch.setenv("XDG_CACHE_HOME", str(disk))
        offloader = Offloader((warnings := []).append, may_use_ram=False)
        kept = [offloader.offload(torch.ones(2**18)) for _ in range(6)]
        assert [each is not None for each in kept] == [True] * 4 + [False] * 2
        assert "XDG_CACHE_HOME" in warnings[0]
        kept.clear()
        assert offloader.offload(torch.ones(2**18)) is not None
