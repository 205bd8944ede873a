"""TRL's trainers, whose losses couple a batch's rows, against the same trainers without moro."""

import pytest
import torch
import transformers
from peft import LoraConfig

from tests.support.models import build_model, byte_tokenizer, write_model
from tests.support.preferences import pairs, thumbs
from tests.support.scripts import WithTrainer, assert_same, not_finite_once, too_large

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
STEPS = 20
ONE_ROW = 44  # tokens


class WithTrl(WithTrainer):
    def train_as(self, name, rows, args=None, **choices):
        self.arguments = getattr(trl, f"{name}Config")
        transformers.set_seed(0)
        data = datasets.Dataset.from_list(rows)
        self.data = lambda _: {"train_dataset": data, "eval_dataset": data.take(4)}
        args = {"max_steps": STEPS, "gradient_accumulation_steps": 1, "gradient_checkpointing": False} | (args or {})
        return self.train(kind=getattr(trl, f"{name}Trainer"), args=args, **choices)


def reward_model():
    config = build_model(num_labels=1, pad_token_id=257).config
    return transformers.AutoModelForSequenceClassification.from_config(config)


def with_a_reference():
    return {"ref_model": build_model()}


def with_lora():
    return {"peft_config": LoraConfig(task_type="CAUSAL_LM")}


COUPLED = {
    "DPO with its coupled variants": (
        "DPO",
        pairs,
        {"loss_type": ["aot", "sft"], "eval_strategy": "epoch"},
        with_a_reference,
    ),
    "DPO, precomputed": ("DPO", pairs, {"precompute_ref_log_probs": True, "gradient_checkpointing": True}, with_lora),
    "KTO": ("KTO", thumbs, {"gradient_accumulation_steps": 2}, with_a_reference),
    "a reward model": ("Reward", pairs, {"center_rewards_coefficient": 0.1}, lambda: {"model": reward_model()}),
}


@pytest.mark.parametrize("case", COUPLED)
def test_a_coupled_loss_is_split_down_to_one_row_and_stays_the_same(tmp_path, case):
    name, rows, args, parts = COUPLED[case]
    unwrapped = WithTrl(tmp_path / "unwrapped", heals=False).train_as(name, rows(40), args, **parts())
    healed = WithTrl(tmp_path / "run", fault=too_large(ONE_ROW, steps=range(3, 12))).train_as(
        name, rows(40), args, **parts()
    )
    assert_same(healed, unwrapped, 1e-5)
    assert (
        healed.run.levels == {1, 2}
        and 1 in healed.run.column("step", "micro_batch")
        and "WARN] Level" not in healed.run.log
    )
    for key in ("loss", "eval_loss", "kl", "rewards/margins", "num_tokens"):
        assert healed.logged(key) == pytest.approx(unwrapped.logged(key), abs=1e-5), key
    assert name != "KTO" or any(healed.logged("kl")[2:11]), "or its rows are not coupled"


def test_a_loss_that_uses_the_models_own_mean_is_left_whole(tmp_path, monkeypatch):
    plain = trl.DPOTrainer.compute_loss

    def with_a_supervised_term(trainer, model, inputs, **more):
        return plain(trainer, model, inputs, **more) + model(inputs["input_ids"], labels=inputs["input_ids"]).loss

    monkeypatch.setattr(trl.DPOTrainer, "compute_loss", with_a_supervised_term)
    scripts = WithTrl(tmp_path / "unwrapped", heals=False), WithTrl(tmp_path / "run", inject=["oom@3"])
    unwrapped, healed = (each.train_as("DPO", pairs(16), {"max_steps": 4}, **with_a_reference()) for each in scripts)
    assert_same(healed, unwrapped)
    assert healed.run.log.count("Level 2 (split) is skipped") == 1
    assert healed.logged("num_tokens") == unwrapped.logged("num_tokens")


def test_a_pair_that_is_not_finite_takes_its_whole_batch_out(tmp_path):
    rows, model = pairs(48), build_model()
    rows[5]["chosen"] = "!!"
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: output * torch.nan if (ids[0] == byte_tokenizer().encode("!")[0]).any() else None
    )
    script = WithTrl(tmp_path).train_as("DPO", rows, {"max_steps": 12}, model=model, **with_a_reference())
    assert script.run.finished["samples_skipped"] == 8


class WithRewards(WithTrl):
    def train_on_rewards(self, name="GRPO", args=None, **choices):
        self.texts = []

        def letters(completions, **_):
            self.texts += completions
            return [float(sum(map(str.isalpha, text))) for text in completions]

        usual = {"num_generations": 4, "max_completion_length": 8, "gradient_accumulation_steps": 2}
        rows = [{"prompt": each["prompt"].rstrip(".")} for each in pairs(24)]
        return self.train_as(name, rows, usual | (args or {}), reward_funcs=letters, **choices)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("GRPO", {"eval_strategy": "steps", "eval_steps": 10, "per_device_eval_batch_size": 4}),
        ("GRPO", {"beta": 0.04, "num_iterations": 2, "loss_type": "bnpo", "top_entropy_quantile": 0.5}),
        ("RLOO", {"max_steps": 8}),
    ],
)
def test_generation_and_its_passes_are_split_and_give_the_same_texts_and_weights(tmp_path, name, args):
    def model():
        return transformers.AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "model"))

    unwrapped = WithRewards(tmp_path / "unwrapped", heals=False).train_on_rewards(name, args, model=model())
    healed = WithRewards(tmp_path / "run", fault=too_large(50, steps=range(3, 12))).train_on_rewards(
        name, args, model=model()
    )
    assert healed.texts == unwrapped.texts, "each text is written and rewarded once, as without moro"
    assert_same(healed, unwrapped, 1e-5)
    assert healed.logged("loss") == pytest.approx(unwrapped.logged("loss"), abs=1e-5)
    assert {"generation", "step 3"} <= set(healed.run.column("oom", "file"))
    assert healed.run.levels == {1, 2} and "only monitors" not in healed.run.log and "is hard" not in healed.run.log


@pytest.mark.parametrize("phase", ["training", "sampling"])
def test_grpo_rolls_back_after_a_nan_and_generates_anew(tmp_path, phase):
    def fault(script, size, output):
        is_hit = torch.is_grad_enabled() or phase == "sampling"
        return not_finite_once(8)(script, size, output) if is_hit else None

    script = WithRewards(tmp_path, fault=fault, save_steps=3, certify_after=1)
    script.train_on_rewards(args={"max_steps": 10})
    assert script.run.column("step", "step") == [*range(1, 8), *range(7, 11)] and len(script.texts) >= 11 * 8
    assert script.run.finished["status"] == "done"


def test_a_reward_model_that_runs_out_of_memory_is_split_too(tmp_path):
    def train(script):
        judge = reward_model()
        script.watch(judge.get_input_embeddings(), lambda output: 100 * len(output))
        args = {"num_generations": 4, "max_completion_length": 4, "max_steps": 4}
        prompts = [{"prompt": each["prompt"]} for each in pairs(8)]
        return script.train_as("GRPO", prompts, args, reward_funcs=judge, reward_processing_classes=byte_tokenizer())

    healed = train(WithTrl(tmp_path / "run", fault=too_large(200)))
    assert_same(healed, train(WithTrl(tmp_path / "unwrapped", heals=False)), 1e-5)
    assert healed.run.column("oom", "file") == ["generation"]


def test_grpo_at_a_ruinous_learning_rate_is_rescued_though_its_loss_shows_nothing(tmp_path, fluent_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(fluent_model)
    script = WithRewards(tmp_path).train_on_rewards(
        args={"optim": "adamw_torch", "learning_rate": 0.3, "max_steps": 8}, model=model
    )
    assert "is too high" in script.run.log and max(map(abs, script.run.losses)) < 0.5
    assert script.run.finished["verdict"] == "unmeasured"
