"""Starting from an adapter, and the settings that shape what is trained, through all that a run can go through."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from moro_core.errors import BadInput, ExitCode
from tests.support.models import CHATML, build_model, write_model
from tests.support.plain_loop import text_rows
from tests.support.reading import chat, jsonl
from tests.support.workshop import assert_same_training, assert_same_weights, text_of

FROM_SCRATCH = {
    "model.chat_template": "turns.jinja",
    "model.special_tokens": ["<|over|>"],
    "dataset.system_prompt": "Be brief.",
    "dataset.train_on_prompt": True,
    "dataset.max_samples": 14,
    "dataset.weights": [0.5, 3],
    "adapter.modules_to_save": ["norm"],
    "adapter.use_dora": True,
    "adapter.use_rslora": True,
    "training.warmup_steps": 3,
}
FROM_AN_ADAPTER = {"adapter.start_from": "earlier"}
BOTH = pytest.mark.parametrize("settings", [FROM_SCRATCH, FROM_AN_ADAPTER], ids=["from scratch", "from an adapter"])


@pytest.fixture(autouse=True)
def _two_sources(shop):
    chats = [chat(("user", text_of(9, row)), ("assistant", text_of(12, -row))) for row in range(20)]
    shop.write(chats[:17])
    (shop.folder / "few.jsonl").write_text(jsonl(*chats[17:]))
    (shop.folder / "turns.jinja").write_text(CHATML.replace("<|im_end|>", "<|over|>"))
    shop.settings |= {"dataset.source": ["data.jsonl", "few.jsonl"], "training.max_steps": 8}


@pytest.fixture(autouse=True)
def earlier(shop):
    """An adapter that peft alone has written, in a shape that is not moro's default."""
    base = build_model(num_hidden_layers=1)
    base.name_or_path = shop.settings["model.name"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(base, config)).save_pretrained(shop.folder / "earlier")
    return adapted


@BOTH
def test_a_rollback_and_a_resume_end_with_the_weights_of_an_unbroken_run(shop, moro, settings):
    shop.settings |= settings | {"training.save_steps": 2, "healing.certify_after": 1, "healing.lr_backoff": 1}
    unbroken = shop.train(name="unbroken")
    shop.train(stop_after=6, inject=["nan@5"])
    assert moro("export run early").code == moro("export run merged --merge").code == 0
    resumed = shop.train()
    assert resumed.column("rollback", "to_step") == [2] and resumed.column("ready", "step") == [0, 6]
    assert_same_weights(resumed, unbroken)
    assert load_file("early/adapter_model.safetensors").keys() == unbroken.weights.keys()


@BOTH
def test_two_workers_train_the_model_of_one(threads, shop, settings):
    threads.configure(settings | {"training.max_steps": 8, "training.gradient_accumulation_steps": 4})
    alone = shop.train(threads.settings, "alone")
    threads.launch(2, inject=["oom@3"])
    assert threads.exit_codes() == {ExitCode.DONE}
    assert_same_training(threads.run, alone)
    assert_same_weights(threads.run, alone, tolerance=1e-4)


@BOTH
def test_the_plan_counts_the_steps_and_the_weights_of_the_run(shop, moro, settings):
    del shop.settings["training.max_steps"]
    shop.config(settings)
    plan, [ready] = json.loads(moro("plan --json").out), shop.train(settings).events("ready")
    assert not any("rough" in note for note in plan["notes"])
    assert (plan["steps"], plan["samples"]) == (ready["total_steps"], ready["samples"])
    rows_of_new_tokens = 2 * 32 * len(settings.get("model.special_tokens", ()))  # known only with the weights
    assert plan["trainable_parameters"] == ready["trainable_parameters"] - rows_of_new_tokens


def test_each_is_refused_by_name_on_a_resume(shop):
    shop.train({"adapter.r": 3, "adapter.alpha": 5}, stop_after=2)
    for key, value in (FROM_SCRATCH | FROM_AN_ADAPTER).items():
        with pytest.raises(BadInput, match=f"{key} went from "):
            shop.train({"adapter.r": 3, "adapter.alpha": 5, key: value})


def test_warmup_steps_take_the_place_of_the_ratio(shop):
    run = shop.train({"training.warmup_steps": 4, "training.lr_scheduler": "constant"})
    rates = run.column("step", "lr")
    assert rates[:4] == sorted(set(rates[:4])) and rates[2] < rates[4] == rates[7] == pytest.approx(1e-3)


def test_a_run_starts_with_the_loss_and_the_shape_of_its_adapter(shop, earlier):
    shop.write(rows := [{"text": "Plums ripen late."}])
    del shop.settings["model.name"]
    run = shop.train(FROM_AN_ADAPTER | {"dataset.source": "data.jsonl"})
    ids = torch.tensor([text_rows(rows)[0][0]])
    assert run.losses[0] == pytest.approx(earlier(ids, labels=ids).loss.item(), abs=1e-5)
    before = load_file("earlier/adapter_model.safetensors")
    assert run.weights.keys() == before.keys() and not any(run.weights[name].equal(before[name]) for name in before)


def test_an_adapters_dropout_is_off_in_the_first_validation(shop):
    shop.settings |= FROM_AN_ADAPTER | {"dataset.validation_ratio": 0.2, "training.fast_paths": False}
    with_it, without = shop.train({"adapter.dropout": 0.5}), shop.train(name="without")
    assert with_it.column("validation", "loss")[0] == without.column("validation", "loss")[0]
    assert with_it.losses[0] != without.losses[0]


def test_a_run_starts_from_another_with_its_added_tokens_and_its_template(shop):
    shop.settings |= {"dataset.source": "few.jsonl", "training.lr_scheduler": "constant"}
    own = {key: FROM_SCRATCH[key] for key in ("model.chat_template", "model.special_tokens")}
    longer = shop.train(own | {"training.max_steps": 9, "training.warmup_steps": 0}, "longer")
    shop.train(own | {"training.warmup_steps": 0}, "first")
    assert shop.train({"adapter.start_from": "runs/first"}).losses[0] == pytest.approx(longer.losses[8], abs=1e-5)
    more = shop.train({"adapter.start_from": "runs/first", "model.special_tokens": ["<|more|>"]}, "more")
    assert "cannot take the new tokens of model.special_tokens" in more.finished["message"]


def test_another_base_than_the_adapters_and_an_endless_warmup_get_warnings(shop):
    other = write_model(shop.folder / "other", num_hidden_layers=1, seed=1)
    log = shop.train(FROM_AN_ADAPTER | {"model.name": str(other), "training.warmup_steps": 9}).log
    assert f"and model.name is {other}" in log and "outlasts the run's 8 steps" in log


def test_a_mistake_in_a_setting_is_refused_with_the_cause(shop, moro):
    deeper = write_model(shop.folder / "deeper")
    for name, (flags, why) in enumerate(
        [
            ("--set adapter.r=8", "adapter.r is 8, but the adapter of adapter.start_from has 3"),
            ("--model deeper", "was not made for this model"),
            (f"--set adapter.start_from={deeper}", "is a whole model. Name it in model.name"),
            ("--set adapter.start_from=earlier/adapter_model.safetensors", "is no folder. Name the one that holds"),
            ("--model ./moved", "If the base of adapter.start_from has moved"),
            ("--set model.chat_template=chatml", "chatml: no such file or folder. Name a Jinja file"),
            ("--set model.special_tokens=<a>,<b>", "Write a list"),
            ("--set adapter.type=qlora", "set model.quantization to nf4"),
            ("--model earlier", "adapter.start_from"),
        ]
    ):
        shop.config(FROM_AN_ADAPTER)
        refused = moro(f"train --run-dir try-{name} {flags}")
        assert refused.code == 2 and why in " ".join((refused.out + refused.err).split())
