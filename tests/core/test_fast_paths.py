"""The fast paths give the model's own gradient, or stay off."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from moro_core.model.fast import fused, products
from moro_core.model.inputs import Packer
from moro_core.model.language_model import LanguageModel
from moro_core.run.events import Ready
from tests.support.models import FAMILIES, build_model, write_model
from tests.support.workshop import assert_same_training, text_of

SLOW = {"training.fast_paths": False}


@pytest.fixture(autouse=True)
def _rows_of_many_lengths(shop):
    shop.write([{"prompt": text_of(2 + row * 7 % 30, row), "completion": text_of(2 + row, -row)} for row in range(24)])
    shop.settings |= {"training.batch_size": 4, "training.learning_rate": 1e-2, "training.warmup_ratio": 0}


def assert_same_gradients(fast, slow):
    assert_same_training(fast, slow)
    assert fast.column("step", "grad_norm") == pytest.approx(slow.column("step", "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_the_gradient_that_it_would_without_them(shop, monkeypatch, family, adapter):
    """A window of 70 tokens has rows on both sides of it."""
    monkeypatch.setattr(products, "fastest", lambda *_: products.by_onednn)
    monkeypatch.setattr(products, "_NARROWEST", 20)
    options = FAMILIES[family] | ({"sliding_window": 70} if "sliding_window" in FAMILIES[family] else {})
    shop.settings |= {"model.name": str(write_model(shop.folder / family, kind=family, **options))}
    fast = shop.train({"adapter.type": adapter})
    assert_same_gradients(fast, shop.train(SLOW | {"adapter.type": adapter}, "slow"))
    assert "differs" not in fast.log
    assert not any("moro_" in file.read_text() for file in fast.run.final.glob("*config.json") if adapter == "none")
    assert ("padded" in fast.log) == (build_model(family, **options).config._attn_implementation != "sdpa")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_they_hold_in_half_precision(any_shop, precision):
    any_shop.settings |= {"training.precision": precision, "training.deterministic": False}
    fast = any_shop.train()
    assert fast.losses == pytest.approx(any_shop.train(SLOW, "slow").losses, abs=0.02)
    assert "differs" not in fast.log and "padded" not in fast.log


def test_rows_are_joined_without_padding_up_to_the_batch_size_and_the_token_limit(shop, monkeypatch):
    real, seen = LanguageModel.loss, []

    def loss(model, rows):
        with model.inner.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].shape)):
            seen.append([len(row) for row in rows])
            return real(model, rows)

    monkeypatch.setattr(LanguageModel, "loss", loss)
    shop.train({"training.micro_batch_tokens": 200, "training.batch_size": 3})
    assert seen[1::2] == [(1, sum(lengths)) for lengths in seen[::2]]
    assert max(map(len, seen[::2])) == 3 and max(map(sum, seen[::2])) <= 200


def test_they_stay_on_when_the_model_changes_between_training_and_evaluation(shop, monkeypatch):
    real, kept = LanguageModel.loss, []

    def loss(model, rows):
        value = real(model, rows)
        kept.append(sum("forward" in vars(layer) for layer in model.inner.modules()))
        assert model.inner.model.norm.forward.func is fused._normed
        return value

    monkeypatch.setattr(LanguageModel, "loss", loss)
    run = shop.train({"dataset.validation_ratio": 0.2, "training.eval_steps": 2})
    assert run.events("validation") and len(set(kept)) == 1


def test_a_model_whose_rows_would_leak_into_each_other_is_padded(shop):
    """Its convolutions look back across the start of a row."""
    options = {"layer_types": ["conv", "full_attention"], "initializer_range": 0.2}
    shop.settings["model.name"] = str(write_model(shop.folder / "hybrid", kind="lfm2", **options))
    fast = shop.train()
    assert "padded, not packed (its" in fast.log
    assert_same_gradients(fast, shop.train(SLOW, "slow"))


@pytest.mark.parametrize("fault", [lambda gradient: gradient * 1.05, lambda gradient: gradient.no_such_method()])
def test_a_path_with_a_wrong_gradient_is_switched_off_alone(shop, monkeypatch, fault):
    real = fused._Norm.backward
    monkeypatch.setattr(fused._Norm, "backward", lambda *given: (fault(real(*given)[0]), None, None))
    fast = shop.train()
    assert "The norms are computed by the model (" in fast.log and "padded" not in fast.log
    assert_same_gradients(fast, shop.train(SLOW, "slow"))


def test_a_missing_gradient_of_lora_a_is_caught_in_half_precision(shop, monkeypatch):
    real = fused._Adapted.backward

    def backward(*given):
        of_inputs, of_gate, of_down, *others = real(*given)
        return of_inputs, of_gate, of_down * 0, *others

    monkeypatch.setattr(fused._Adapted, "backward", backward)
    assert "its gradient for lora_A differs" in shop.train({"training.precision": "bf16", "training.max_steps": 1}).log


def test_a_model_that_makes_its_own_mask_keeps_it(shop):
    shop.settings["model.name"] = str(write_model(shop.folder / "doge", kind="doge"))
    fast = shop.train()
    assert "padded, not packed (this model" in fast.log
    assert_same_gradients(fast, shop.train(SLOW, "slow"))


def test_rows_that_cannot_be_joined_are_padded_without_a_look_at_their_values(shop, monkeypatch):
    """As in fp32 on a GPU, where transformers' search for packed rows would wait for the device."""

    def forbid_the_search(event):
        if isinstance(event, Ready):
            monkeypatch.delattr("transformers.masking_utils.find_packed_sequence_indices")

    slow = shop.train(SLOW, "slow")
    monkeypatch.setattr("moro_core.model.fast.paths._cannot_pack", lambda *_: "not here")
    fast = shop.train(on_event=forbid_the_search)
    assert "given a mask" not in fast.log
    assert_same_gradients(fast, slow)


def test_the_variable_length_kernel_is_called_as_it_is_documented(shop, monkeypatch):
    """The kernel needs a GPU, so its contract stands in for it."""
    pytest.importorskip("torch.nn.attention.varlen")

    def kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa):
        lengths = cu_seq_q.diff().tolist()
        assert (cu_seq_k.dtype, max_q, max_k, window_size) == (torch.int32, max(lengths), max(lengths), (-1, 0))
        rows = zip(*(each.transpose(0, 1).split(lengths, dim=1) for each in (query, key, value)), strict=True)
        options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
        calls.append(lengths)
        return torch.cat([scaled_dot_product_attention(*row, **options) for row in rows], dim=1).transpose(0, 1)

    calls = []
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    monkeypatch.setattr("moro_core.model.fast.paths.Packer", lambda model, _: Packer(model, "in_one_kernel"))
    shop.settings["model.name"] = str(write_model(shop.folder / "grouped", num_key_value_heads=1))
    fast = shop.train()
    assert calls and "padded" not in fast.log
    assert_same_gradients(fast, shop.train(SLOW, "slow"))
