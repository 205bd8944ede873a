"""What moro computes is what a plain loop computes."""

import peft
import pytest
import torch
import transformers

from tests.support.models import build_model, byte_tokenizer, write_model
from tests.support.plain_loop import ALL_WEIGHTS, plain_losses, text_rows
from tests.support.workshop import assert_same_training, text_of, texts


@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
def test_losses_on_text_match_a_plain_adamw_loop(shop, tiny_model, weight_decay):
    shop.write(rows := texts(38))
    run = shop.train(ALL_WEIGHTS | {"training.epochs": 2, "training.weight_decay": weight_decay})
    assert run.losses == pytest.approx(plain_losses(tiny_model, text_rows(rows), 20, 4, weight_decay), abs=1e-4)
    assert run.losses[-1] < run.losses[0] - 0.3


def test_losses_on_pairs_match_a_plain_loop_that_learns_only_the_answers(shop, tiny_model):
    pairs = [{"prompt": text_of(9 + row, row), "completion": text_of(30 - row, -row)} for row in range(24)]
    shop.write(pairs)
    encode, rows = byte_tokenizer().encode, []
    for pair in pairs:
        prompt = encode(f"<|im_start|>user\n{pair['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        rows.append((prompt + encode(pair["completion"] + "<|im_end|>"), len(prompt)))
    assert shop.train(ALL_WEIGHTS).losses == pytest.approx(plain_losses(tiny_model, rows, 6, 4), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "has_own_loss"),
    [
        ("gemma2", {"head_dim": 16, "final_logit_softcapping": 0.5, "pad_token_id": None}, True),
        ("granite", {"logits_scaling": 4.0}, True),
        ("llama", {"tie_word_embeddings": True}, False),
    ],
)
def test_a_model_keeps_its_own_loss(shop, kind, options, has_own_loss):
    folder = write_model(shop.folder / kind, kind=kind, **options)
    run = shop.train(ALL_WEIGHTS | {"model.name": str(folder)})
    assert run.losses == pytest.approx(plain_losses(folder, text_rows(texts(40)), 10, 4), abs=1e-4)
    assert ("a loss of its own" in run.log) == has_own_loss


def test_logits_in_many_chunks_give_the_same_training(shop, monkeypatch):
    whole = shop.train(ALL_WEIGHTS, "whole")
    monkeypatch.setattr("moro_core.model.loss._LOGITS_PER_CHUNK", {"cpu": 259 * 7})
    assert_same_training(shop.train(ALL_WEIGHTS), whole)


@pytest.mark.parametrize(("batch", "accumulation"), [(1, 6), (3, 2), (6, 1)])
def test_any_split_of_the_effective_batch_gives_the_same_training(shop, batch, accumulation):
    reference = shop.train({"training.gradient_accumulation_steps": 3}, "reference")
    split = shop.train({"training.batch_size": batch, "training.gradient_accumulation_steps": accumulation})
    assert_same_training(split, reference)
    assert split.column("step", "grad_norm") == pytest.approx(reference.column("step", "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_keeps_trained_weights_in_fp32(any_shop, precision, adapter):
    exact = any_shop.train({"adapter.type": adapter}, "exact")
    half = any_shop.train({"adapter.type": adapter, "training.precision": precision})
    assert half.losses == pytest.approx(exact.losses, abs=0.03)
    assert half.losses != exact.losses
    assert {weight.dtype for weight in half.weights.values()} == {torch.float32}


def test_an_fp16_overflow_is_no_fault_and_costs_no_step(any_shop, monkeypatch):
    settings = {"adapter.type": "none", "training.precision": "fp16"}
    calm = any_shop.train(settings, "calm")
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *given, **named: scaler(*given, init_scale=2.0**30, **named))
    overflowing = any_shop.train(settings)
    assert overflowing.losses == pytest.approx(calm.losses, abs=5e-3)
    assert not overflowing.events("rollback")


def test_a_step_with_no_target_token_is_no_fault_but_a_run_without_one_is(shop):
    shop.settings |= {"dataset.max_seq_length": 40, "healing.clamp": "truncate"}
    shop.write(rows := [{"prompt": text_of(80, row), "completion": "fig"} for row in range(7)])
    assert shop.train(name="hopeless").finished["exit_code"] == 2
    shop.write([*rows, {"text": "fig"}])
    run = shop.train()
    assert run.losses.count(None) == 1
    assert (run.finished["status"], run.finished["samples_clamped"]) == ("done", 7)
    assert "7 of 8 samples lose their whole answer" in run.log


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [("constant", [0.5, 1, 1, 1]), ("linear", [0.5, 1, 1, 0.5]), ("cosine", [0.5, 1, 1, 0.5])],
)
def test_the_rate_is_a_function_of_the_step(shop, scheduler, expected):
    run = shop.train({"training.lr_scheduler": scheduler, "training.max_steps": 4, "training.warmup_ratio": 0.5})
    assert run.column("step", "lr") == pytest.approx([share * 1e-3 for share in expected])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_final_adapter_loads_with_plain_peft_and_has_the_validation_loss(shop, kind):
    folder = write_model(shop.folder / kind, kind=kind)
    shop.write(rows := texts(40))
    run = shop.train({"model.name": str(folder), "dataset.validation_ratio": 0.1, "training.learning_rate": 1e-2})
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run.run.final).eval()
    assert transformers.AutoTokenizer.from_pretrained(run.run.final).chat_template
    with torch.no_grad():
        losses = [model(input_ids=(row := torch.tensor([ids])), labels=row).loss.item() for ids, _ in text_rows(rows)]
    assert min(losses) <= run.column("validation", "loss")[-1] <= max(losses) < run.losses[0] - 0.1


def test_a_model_without_a_language_head_is_refused(shop):
    folder = write_model(shop.folder / "headless", build_model().model)
    finished = shop.train({"model.name": str(folder)}).finished
    assert finished["exit_code"] == 2
    assert "lm_head.weight" in finished["message"]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"adapter.target_modules": ["q_proj", "v_prj"]}, "Did you mean v_proj?"),
        ({"model.name": "nobody/nothing"}, "nobody/nothing is not in the cache"),
        ({"memory.vram_gb": 1.05}, "before its first step"),
        ({"training.device": "cuda:99"}, "Pass --device"),
    ],
)
def test_a_model_that_cannot_train_here_is_bad_input(shop, settings, says):
    finished = shop.train(settings).finished
    assert finished["exit_code"] == 2
    assert says in finished["message"]
