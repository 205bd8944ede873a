import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_architectures import tiny_model

from moro_core.healing.ladder import Ladder
from moro_core.integrations import splitting
from moro_core.integrations.model import layers_to_watch
from moro_core.model.rungs import ExactRungs
from tests.support.models import build_model, byte_tokenizer
from tests.support.scripts import (
    STEPS,
    WithSFTTrainer,
    WithTrainer,
    assert_same,
    not_finite_once,
    once_at,
    out_of_memory,
    too_large,
)
from tests.support.workshop import text_of

SAVES = {"save_strategy": "steps", "save_steps": 4}


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(Ladder, "waits", lambda *_: (0.1,))


@pytest.fixture
def pair(tmp_path):
    def train(kind, /, fault=None, options=None, model=lambda: None, **choices):
        healed = kind(tmp_path / "run", fault=fault, **options or {}).train(model=model(), **choices)
        return healed, kind(tmp_path / "unwrapped", heals=False).train(model=model(), **choices | {"body": None})

    return train


def classifier():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=259, **shape, **dropout))


def briefly(kind):
    return {"args": {"max_steps": 3}} | ({"peft_config": None} if kind is WithSFTTrainer else {})


def labelled():
    rows = [{**byte_tokenizer()(text_of(20 + row % 9, row)), "label": row % 2} for row in range(38)]
    return {"train_dataset": rows, "eval_dataset": rows[:10], "data_collator": None}


@pytest.mark.parametrize(
    "args", [{}, {"packing": True, "max_length": 96}, {"padding_free": True}, {"gradient_checkpointing": True}]
)
def test_packed_and_padding_free_batches_split_exactly_and_trl_counts_each_token_once(pair, args):
    healed, unwrapped = pair(WithSFTTrainer, too_large(70), args=args)
    assert_same(healed, unwrapped, 1e-5)
    assert healed.run.levels == {1, 2} and "WARN] Level" not in healed.run.log
    assert healed.logged("num_tokens") == unwrapped.logged("num_tokens")
    assert healed.logged("loss") == pytest.approx(unwrapped.logged("loss"), abs=1e-4)


@pytest.mark.parametrize("kind", [WithTrainer, WithSFTTrainer])
@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_5", "nemotron_h", "lfm2"])
def test_models_with_towers_and_recurrent_layers_split_exactly(pair, kind, model_type):
    healed, unwrapped = pair(kind, too_large(70), model=lambda: tiny_model(model_type), **briefly(kind))
    assert_same(healed, unwrapped, 1e-4)
    assert healed.run.levels == {1, 2} and "WARN] Level" not in healed.run.log


@pytest.mark.parametrize("kind", [WithTrainer, WithSFTTrainer])
def test_a_mixture_splits_with_a_notice_and_its_balancing_loss_keeps_its_weight(pair, kind):
    def mixture():
        return build_model("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)

    healed, unwrapped = pair(kind, too_large(70), model=mixture, **briefly(kind))
    assert healed.run.levels == {1, 2} and "the loss that balances the experts" in healed.run.log
    assert healed.logged("loss") == pytest.approx(unwrapped.logged("loss"), rel=0.01)


def test_the_layers_of_a_model_with_a_tower_are_found_inside_a_users_own_module():
    wrapper = torch.nn.ModuleDict({"inner": (inner := tiny_model("mistral3"))})
    wrapper.config = inner.config
    assert layers_to_watch(wrapper) == list(inner.model.language_model.layers)


def test_a_classifier_splits_exactly_in_training_and_in_evaluation(pair):
    healed, unwrapped = pair(WithTrainer, too_large(60, steps=[3, STEPS + 1]), model=classifier, **labelled())
    assert_same(healed, unwrapped, 1e-5)
    got, wanted = (each.trainer.predict(labelled()["eval_dataset"]) for each in (healed, unwrapped))
    assert got.predictions == pytest.approx(wanted.predictions, abs=1e-5)
    assert list(got.label_ids) == list(wanted.label_ids)
    assert got.metrics["test_loss"] == pytest.approx(wanted.metrics["test_loss"], abs=1e-5)


@pytest.mark.parametrize("kind", [WithTrainer, WithSFTTrainer])
def test_evaluation_within_a_run_heals_and_is_recorded(pair, kind):
    def fault(script, tokens, _output):
        return out_of_memory() if tokens > 100 and not torch.is_grad_enabled() else None

    healed, unwrapped = pair(kind, fault, args={"eval_strategy": "steps", "eval_steps": 6})
    assert_same(healed, unwrapped)
    assert healed.run.column("validation", "loss") == pytest.approx(unwrapped.logged("eval_loss"), abs=1e-5)
    assert set(healed.run.column("oom", "phase")) == {"evaluation"}


def test_a_loss_of_the_users_is_kept_and_weighed_by_its_tokens(pair):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs).logits[:, :-1].transpose(1, 2)
            return torch.nn.functional.cross_entropy(logits, labels[:, 1:], label_smoothing=0.2)

    healed, unwrapped = pair(WithTrainer, too_large(100), kind=Own)
    assert_same(healed, unwrapped, 1e-5)
    assert healed.run.levels == {1, 2}


@pytest.mark.parametrize(
    ("kind", "args", "top"),
    [
        (WithTrainer, {}, "chunks"),
        (WithSFTTrainer, {"padding_free": True}, "streaming"),
        (WithSFTTrainer, {"gradient_checkpointing": True}, "streaming"),
    ],
)
def test_a_long_sample_stays_whole_on_the_exact_rungs(pair, monkeypatch, kind, args, top):
    switch, modes = ExactRungs.switch, []
    monkeypatch.setattr(ExactRungs, "switch", lambda *given: (switch(*given), modes.append(given[1])))

    def fault(script, tokens, _output):
        return out_of_memory() if script.heals and tokens > 400 and modes[-1] != top else None

    rows = [text_of(600), *(text_of(30, row) for row in range(15))]
    choices = {"rows": rows, "args": args | {"max_steps": 2, "eval_strategy": "epoch"}}
    healed, unwrapped = pair(kind, fault, model=lambda: build_model(num_hidden_layers=4), **choices)
    assert_same(healed, unwrapped, 1e-5)
    assert top in healed.run.column("step", "rung") and not healed.run.ledger
    assert healed.logged("eval_loss") == pytest.approx(unwrapped.logged("eval_loss"), abs=1e-5)
    assert not any("forward" in vars(layer) for layer in layers_to_watch(healed.model))


@pytest.mark.parametrize(("kind", "args"), [(WithTrainer, {}), (WithSFTTrainer, {"padding_free": True})])
@pytest.mark.parametrize("clamp", ["window", "truncate"])
def test_a_long_sample_climbs_to_level_4_and_is_in_the_ledger(tmp_path, kind, args, clamp):
    rows = [*(text_of(30, row) for row in range(47)), "A long one: " + text_of(300)]
    choices = {"rows": rows, "args": args | {"max_steps": 6}}
    clean = kind(tmp_path / "clean").train(**choices)
    run = kind(tmp_path / "run", fault=too_large(200, steps=range(99)), clamp=clamp).train(**choices).run
    [entry] = run.ledger
    assert (run.levels, entry["action"], "A long one" in entry["reason"]) == ({1, 2, 3, 4}, clamp, True)
    lost = sum(clean.run.column("step", "target_tokens")) - sum(run.column("step", "target_tokens"))
    assert lost == run.finished["tokens_dropped"] and (lost == 0) == (clamp == "window")


def test_callbacks_and_logs_follow_a_rollback_with_dropout_and_adam(pair):
    healed, unwrapped = pair(
        WithTrainer,
        options={"certify_after": 1},
        model=lambda: build_model(attention_dropout=0.3),
        args=SAVES | {"optim": "adamw_torch", "learning_rate": 1e-3, "eval_on_start": True, "warmup_steps": 2},
        body=once_at(7, lambda script: script.send("rollback")),
    )
    assert_same(healed, unwrapped)
    assert healed.heard == [("begin", 0), *(("step", step) for step in (*range(1, 8), *range(5, STEPS + 1)))]
    for key in ("loss", "learning_rate", "eval_loss", "epoch"):
        assert healed.logged(key) == pytest.approx(unwrapped.logged(key), abs=1e-5)


def test_the_trainer_logs_the_rate_that_is_applied(tmp_path):
    script = WithTrainer(tmp_path, fault=not_finite_once(3)).train()
    assert script.logged("learning_rate") == pytest.approx(script.run.column("step", "lr")[2:])


@pytest.mark.parametrize("step", [8, STEPS])
def test_weights_that_are_not_finite_are_never_saved_or_returned(tmp_path, step):
    spoil = once_at(step, lambda script: script.model.lm_head.weight.data.fill_(torch.nan))
    script = WithTrainer(tmp_path).train(args=SAVES, body=spoil)
    saved = [load_file(path) for path in tmp_path.glob("checkpoint-*/model.safetensors")]
    assert (len(saved), script.run.column("rollback", "step")) == (3, [step])
    assert all(value.isfinite().all() for weights in (script.weights, *saved) for value in weights.values())


@pytest.mark.parametrize(("fault", "cause"), [(lambda grad: grad.fill_(torch.nan), "nan"), (out_of_memory, "oom")])
def test_a_fault_between_the_gradient_and_the_update_rolls_back(tmp_path, fault, cause):
    script = WithTrainer(tmp_path).build()
    strike = once_at(3, lambda script: fault(script.model.lm_head.weight.grad))
    callback = transformers.TrainerCallback()
    callback.on_pre_optimizer_step = lambda *_, **__: strike(script)
    script.trainer.add_callback(callback)
    script.trainer.train()
    assert script.run.column("step", "step") == [1, 2, 3, *range(1, STEPS + 1)]
    assert script.run.column("rollback", "cause") == [cause]


def test_it_resumes_from_the_unwrapped_trainers_newest_intact_checkpoint(tmp_path):
    unwrapped = WithTrainer(tmp_path, heals=False).train(args=SAVES)
    shutil.copy(tmp_path / "checkpoint-12/trainer_state.json", tmp_path / "checkpoint-12/model.safetensors")
    (tmp_path / "checkpoint-8/trainer_state.json").unlink()
    body = once_at(7, lambda script: script.send("rollback"))
    resumed = WithTrainer(tmp_path).train(args={"save_steps": 99}, resume=True, body=body)
    assert resumed.run.column("step", "step") == [5, 6, 7, *range(5, STEPS + 1)]
    assert_same(resumed, unwrapped)


@pytest.mark.parametrize(
    ("resume", "args"), [(False, {}), (None, {"learning_rate": 0.01}), (None, {"warmup_steps": 2})]
)
def test_it_starts_anew_when_asked_to_or_when_the_script_has_changed(tmp_path, resume, args):
    with pytest.raises(SystemExit):
        WithTrainer(tmp_path).train(body=once_at(3, lambda script: script.send("stop")))
    run = WithTrainer(tmp_path).train(resume=resume, args=args).run
    assert (run.column("ready", "step"), "starts anew, because" in run.log) == ([0], bool(args))


def test_a_mean_is_not_taken_for_a_sum_when_no_two_samples_fit(pair):
    assert_same(*pair(WithTrainer, too_large(30), model=classifier, **labelled()), 1e-5)


def test_a_sum_is_known_for_one_when_no_two_samples_fit(pair):
    healed, unwrapped = pair(WithTrainer, too_large(24), rows=[text_of(24, row) for row in range(38)])
    assert_same(healed, unwrapped, 1e-5)
    assert "taken to be a sum" in healed.run.log


def test_a_stream_that_has_started_again_goes_back_to_its_place(pair):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(labelled()["train_dataset"]).to_iterable_dataset()
    body = once_at(10, lambda script: script.send("rollback", "8"))
    options = {"save_steps": 4, "certify_after": 1}
    assert_same(*pair(WithTrainer, None, options, classifier, body=body, **labelled() | {"train_dataset": rows}))


def test_early_stopping_and_the_best_model_go_back_too(tmp_path):
    def train(name, body=None, **options):
        args = SAVES | {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
        script = WithTrainer(tmp_path / name, **options).build(args=args | {"greater_is_better": True}, body=body)
        script.trainer.add_callback(transformers.EarlyStoppingCallback(4))
        script.trainer.train()
        return script

    healed = train("run", once_at(7, lambda script: script.send("rollback", "4")), certify_after=1)
    assert_same(healed, unwrapped := train("unwrapped", heals=False))
    assert healed.step == unwrapped.step == 10


@pytest.mark.gpu
def test_rounding_on_a_card_does_not_pass_for_samples_that_depend_on_each_other(tmp_path, monkeypatch):
    real, errors = splitting._error, []
    monkeypatch.setattr(splitting, "_error", lambda *given: errors.append(real(*given)) or errors[-1])
    model = build_model(hidden_size=1024, intermediate_size=4096, num_hidden_layers=12, num_attention_heads=16)
    script = WithTrainer(tmp_path, fault=too_large(100))
    script.train(model=model, args={"use_cpu": False, "bf16": torch.cuda.is_bf16_supported(), "learning_rate": 1e-4})
    print(f"Errors of the split check, by weighing, against {splitting._IN_16_BITS}: {errors}")  # for make gpu-check
    assert 2 in script.run.levels


def test_a_run_that_a_callback_has_ended_goes_on_when_asked_to(tmp_path):
    end = once_at(5, lambda script: setattr(script.trainer.control, "should_training_stop", True))
    WithTrainer(tmp_path / "run").train(body=end)
    with pytest.raises(SystemExit, match="2"):
        WithTrainer(tmp_path / "run").train(resume=True, args={"seed": 1})
    resumed = WithTrainer(tmp_path / "run").train(resume=True)
    assert resumed.run.column("ready", "step") == [0, 5]
    assert_same(resumed, WithTrainer(tmp_path / "unwrapped", heals=False).train())


def test_a_rollback_removes_the_trainers_later_checkpoints(tmp_path):
    def body(script):
        if script.step in (9, 5) and (script.step == 9) != bool(script.run.events("rollback")):
            script.send(*["rollback", "4"] if script.step == 9 else ["stop"])

    with pytest.raises(SystemExit):
        WithTrainer(tmp_path, certify_after=1).train(args=SAVES, body=body)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]


def test_a_trainer_that_lacks_a_private_method_is_only_monitored(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_load_best_model")
    monitored = WithTrainer(tmp_path / "out").train()
    assert "only monitors this run" in monitored.run.log and "which lacks _load_best_model" in monitored.run.log
    assert monitored.run.finished["status"] == "done"
    assert_same(monitored, WithTrainer(tmp_path / "unwrapped", heals=False).train(), 0)
