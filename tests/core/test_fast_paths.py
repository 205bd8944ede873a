"""The fast paths give the model's own gradient, or stay off."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from moro_core.device.choice import DTYPES
from moro_core.model import attention
from moro_core.model.fast import fused, paths, products
from moro_core.model.inputs import Packer
from moro_core.model.language_model import ComputedPrefix
from moro_core.recipes.sft import SftTask
from moro_core.run.events import Ready
from tests.support.models import FAMILIES, build_model, write_model
from tests.support.workshop import assert_same_gradients, text_of

SLOW = {"training.fast_paths": False}


@pytest.fixture(autouse=True)
def _rows_of_many_lengths(shop):
    shop.write([{"prompt": text_of(2 + row * 7 % 30, row), "completion": text_of(2 + row, -row)} for row in range(24)])
    shop.settings |= {"training.batch_size": 4, "training.learning_rate": 1e-2, "training.warmup_ratio": 0}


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


def micro_batches(shop, monkeypatch, settings):
    """The lengths of the rows in each micro-batch of training, and the shape that the model gets them in."""
    real, seen = SftTask.forward_backward, []

    def forward_backward(task, rows, *others):
        embeddings = task._model.inner.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, ids, __: seen.append((list(map(len, rows)), ids[0].shape))):
            return real(task, rows, *others)

    monkeypatch.setattr(SftTask, "forward_backward", forward_backward)
    shop.train(settings | {"health.audit_share": 0})
    return seen


def test_rows_are_packed_without_their_last_token_up_to_the_batch_size_and_the_token_limit(shop, monkeypatch):
    seen = micro_batches(shop, monkeypatch, {"training.micro_batch_tokens": 150, "training.batch_size": 3})
    assert all(shape[0] == 1 and shape[1] <= sum(lengths) - len(lengths) for lengths, shape in seen)
    assert max(len(lengths) for lengths, _ in seen) == 3 and max(shape[1] for _, shape in seen) <= 150


def test_the_automatic_batch_size_counts_as_four_and_sets_no_limit_on_rows(shop, monkeypatch):
    four = shop.train(name="four")
    seen = micro_batches(shop, monkeypatch, {"training.batch_size": "auto", "training.micro_batch_tokens": 8192})
    assert [len(lengths) for lengths, _ in seen] == [8, 8, 8]
    assert_same_gradients(shop.record(), four)


def test_the_last_feed_forward_layer_runs_only_where_a_target_is_predicted(shop, monkeypatch):
    real, tokens = fused.Kernels.gate_backward, []
    monkeypatch.setattr(fused.Kernels, "gate_backward", lambda *given: tokens.append(given[1].shape[1]) or real(*given))
    run = shop.train({"health.audit_share": 0}, on_event=lambda event: isinstance(event, Ready) and tokens.clear())
    assert sum(tokens) == sum(run.column("step", "target_tokens")) < sum(run.column("step", "tokens")) / 2


def test_they_stay_on_when_the_model_changes_between_training_and_evaluation(shop, monkeypatch):
    real, kept = SftTask.forward_backward, []

    def forward_backward(task, *others):
        loss, model = real(task, *others), task._model.inner
        kept.append(sum("forward" in vars(layer) for layer in model.modules()))
        assert model.model.norm.forward.func is fused._normed
        return loss

    monkeypatch.setattr(SftTask, "forward_backward", forward_backward)
    run = shop.train({"dataset.validation_ratio": 0.2, "training.eval_steps": 2})
    assert run.events("validation") and len(set(kept)) == 1


def test_qlora_has_the_fused_layers_and_the_same_gradient(any_shop, monkeypatch):
    pytest.importorskip("bitsandbytes")
    real, bases = fused.matrix_of, set()
    monkeypatch.setattr(fused, "matrix_of", lambda layer: bases.add(type(layer).__name__) or real(layer))
    any_shop.settings |= {
        "model.quantization": "nf4",
        "model.name": str(write_model(any_shop.folder / "m", hidden_size=64)),
    }
    fast = any_shop.train()
    assert bases == {"Linear4bit"} and "differs" not in fast.log
    assert_same_gradients(fast, any_shop.train(SLOW, "slow"))


def test_rounding_in_many_layers_is_not_taken_for_a_fault(shop):
    """With weights this large, each layer amplifies the rounding of those before it."""
    deep = write_model(shop.folder / "deep", num_hidden_layers=16, initializer_range=0.3)
    run = shop.train({"model.name": str(deep), "training.precision": "bf16", "training.max_steps": 1})
    assert run.finished["status"] == "done" and "differs" not in run.log


@pytest.mark.parametrize(("precision", "weights"), [("fp32", 0.2), ("fp32", 0.002), ("bf16", 0.02)])
def test_a_model_whose_rows_would_leak_into_each_other_is_padded(shop, monkeypatch, precision, weights):
    """Its convolutions look back across the start of a row, which small weights or rounding would hide."""
    monkeypatch.setattr(paths, "mixes_tokens_outside_attention", lambda _: False)  # as for a layer of a new kind
    options = {"layer_types": ["conv", "full_attention"], "initializer_range": weights}
    shop.settings["model.name"] = str(write_model(shop.folder / "hybrid", kind="lfm2", **options))
    fast = shop.train({"training.precision": precision})
    assert "padded, not packed (its layers read across the start of a row)" in fast.log
    if precision == "fp32":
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
    assert "gradient for lora_A in layer 1" in shop.train({"training.precision": "bf16", "training.max_steps": 1}).log


def test_a_model_that_the_probe_cannot_look_into_trains_without_them(shop, monkeypatch):
    monkeypatch.setattr("moro_core.model.probe._by_token", None)
    fast = shop.train()
    assert "trains without the fast paths" in fast.log
    assert_same_gradients(fast, shop.train(SLOW, "slow"))


def test_a_model_that_makes_its_own_mask_keeps_it(shop):
    model, tokens = build_model("doge").eval(), torch.arange(5, 25)[None]
    if not torch.allclose(model(tokens).logits[:, :10], model(tokens[:, :10]).logits, atol=1e-4):
        pytest.skip("in older releases of transformers, this model sees later tokens")
    shop.settings["model.name"] = str(write_model(shop.folder / "doge", kind="doge"))
    fast = shop.train()
    assert "padded, not packed (this model" in fast.log
    assert_same_gradients(fast, shop.train(SLOW, "slow"))


def test_rows_that_cannot_be_packed_are_padded_without_a_look_at_their_values(shop, monkeypatch):
    """On a GPU, transformers' search for packed rows would wait for the device."""

    def forbid_the_search(event):
        if isinstance(event, Ready):
            monkeypatch.delattr("transformers.masking_utils.find_packed_sequence_indices")

    slow = shop.train(SLOW, "slow")
    monkeypatch.setattr(attention, "_rows_after_the_prefix", None)
    fast = shop.train(on_event=forbid_the_search)
    assert "padded, not packed" in fast.log and "given a mask" not in fast.log
    assert_same_gradients(fast, slow)


@pytest.mark.parametrize("release", ["2.11", "2.12"])
def test_the_variable_length_kernel_is_called_as_each_release_of_pytorch_documents_it(shop, monkeypatch, release):
    """The kernel needs a GPU, so its contract stands in for it."""
    pytest.importorskip("torch.nn.attention.varlen")

    def in_2_11(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size):
        queries, keys = cu_seq_q.diff().tolist(), cu_seq_k.diff().tolist()
        assert (cu_seq_k.dtype, max_q, max_k, window_size) == (torch.int32, max(queries), max(keys), (-1, 0))
        calls.append(keys != queries and len(keys) > 1)
        attended = []
        for row in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
            mask = torch.ones(len(row[0]), len(row[1]), dtype=torch.bool).tril(len(row[1]) - len(row[0]))
            heads_first = (each.transpose(0, 1) for each in row)
            attended.append(scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True))
        return torch.cat(attended, dim=1).transpose(0, 1)

    def in_2_12(query, key, *others, scale, window_size, enable_gqa=False):
        assert enable_gqa == (query.shape[1] != key.shape[1])
        return in_2_11(query, key, *others, scale=scale, window_size=window_size)

    calls = []
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", in_2_11 if release == "2.11" else in_2_12)
    monkeypatch.setattr(attention, "_variable_length_options", attention._variable_length_options.__wrapped__)
    monkeypatch.setattr("moro_core.model.fast.paths.Packer", lambda model, _: Packer(model, "in_one_kernel"))
    shop.settings["model.name"] = str(write_model(shop.folder / "grouped", num_key_value_heads=1))
    fast = shop.train()
    assert any(calls) and "padded" not in fast.log and "differs" not in fast.log
    assert_same_gradients(fast, shop.train(SLOW, "slow"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("bf16", {}),
        ("bf16", {"training.gradient_checkpointing": True}),
        ("bf16", {"adapter.type": "none"}),
        ("bf16", {"model.quantization": "nf4"}),
        ("fp16", {}),
        ("fp32", {}),
    ],
    ids=["bf16", "checkpointing", "all weights", "QLoRA", "fp16", "fp32"],
)
def test_every_path_is_on_and_together_they_give_the_slow_gradient(shop, monkeypatch, device, precision, settings):
    if "model.quantization" in settings:
        pytest.importorskip("bitsandbytes")
    real, prefixes = ComputedPrefix.backward, []
    monkeypatch.setattr(ComputedPrefix, "backward", lambda prefix: prefixes.append(prefix.length) or real(prefix))
    shared, width = (40, 64) if device == "cpu" else (400, 256)
    shop.write(
        [{"prompt": text_of(shared) + text_of(row + 2, row), "completion": text_of(9, row)} for row in range(16)]
    )
    model = write_model(shop.folder / "grouped", hidden_size=width, num_attention_heads=4)
    shop.settings |= settings | {"model.name": str(model), "training.device": device, "training.precision": precision}
    shop.settings |= {"training.batch_size": "auto", "training.learning_rate": 1e-3}
    fast, slow = shop.train(), shop.train(SLOW, "slow")
    notices = [each for each in fast.column("notice", "message") if each not in slow.column("notice", "message")]
    lacking = device != "cpu" and attention.why_no_variable_length_kernel(torch.device(device), DTYPES[precision])
    assert [each for each in notices if "runs/" not in each and not (lacking and lacking in each)] == []
    assert max(prefixes) > shared
    assert fast.losses == pytest.approx(slow.losses, abs=0.01)
    assert fast.column("step", "grad_norm") == pytest.approx(slow.column("step", "grad_norm"), rel=0.03)
