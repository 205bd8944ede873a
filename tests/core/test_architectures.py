"""Architectures that are more than attention and a feed-forward layer. A benchmark takes all the others."""

import json

import peft
import pytest
import torch
import transformers
from architectures import MATCHES, REFUSED, compare
from safetensors.torch import load_file
from tiny_architectures import tiny_model

from moro_core.config.sources import from_assignment
from tests.support.models import loaded_as_its_card_says, write_model
from tests.support.plain_loop import text_rows
from tests.support.workshop import texts

KINDS = {
    "a vision tower, and linear attention": "qwen3_5",
    "a tower, and no causal class": "mistral3",
    "a Mamba hybrid": "falcon_h1",
    "stacked experts": "gpt_oss",
    "grouped linear layers": "deepseek_v4",
    "layers that peft renames": "laguna",
    "layers that share weights": "zamba",
    "labels that are not shifted": "prophetnet",
    "padding on the left only": "kolibri1_1",
}


def use(shop, model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    folder = write_model(shop.folder / model_type, tiny_model(model_type))
    shop.settings |= {"model.name": str(folder), "training.max_steps": 2}
    return folder


@pytest.mark.parametrize("model_type", KINDS.values(), ids=KINDS)
def test_training_and_both_exports_match_a_plain_loop(tmp_path, model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    assert compare(model_type, tmp_path, []) == (MATCHES, "")


@pytest.mark.parametrize("setting", ["use_dora=true", "use_rslora=true", "modules_to_save=[lm_head, norm]"])
def test_each_form_of_adapter_matches_a_plain_loop(tmp_path, setting):
    assert compare("llama", tmp_path, list(from_assignment(f"adapter.{setting}"))) == (MATCHES, "")


@pytest.mark.parametrize(
    ("model_type", "why"),
    [("cpmant", "see the later ones"), ("paligemma", "see the later ones"), ("git", "fails a trial")],
)
def test_a_model_that_cannot_predict_the_next_token_is_refused(tmp_path, model_type, why):
    outcome, reason = compare(model_type, tmp_path, [])
    assert outcome == REFUSED and why in reason


@pytest.mark.parametrize("targets", ["auto", ["q_proj", "k_proj", "v_proj", "o_proj"]])
def test_a_tower_is_not_adapted_and_a_merge_keeps_it_with_its_processor(shop, moro, targets):
    base = use(shop, "gemma4")
    config = transformers.AutoConfig.from_pretrained(base)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "position_embedding_size": 16}
    config.vision_config = transformers.Gemma4VisionConfig(**sizes)
    write_model(base, transformers.AutoModelForImageTextToText.from_config(config))
    (base / "preprocessor_config.json").write_text('{"processor_class": "Gemma4Processor"}')
    run = shop.train({"adapter.target_modules": targets})
    assert run.weights and all(".language_model." in name for name in run.weights)

    assert moro("export run merged --merge").code == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (base, shop.folder / "merged"))
    tower = [name for name in before if "vision" in name]
    assert before.keys() == after.keys() and tower and all(before[name].equal(after[name]) for name in tower)
    for folder in (run.run.final, shop.folder / "merged"):
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"processor_class": "Gemma4Processor"}
        assert loaded_as_its_card_says(folder).config.vision_config


def test_an_adapter_that_was_trained_without_the_tower_goes_on_with_it(shop):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(use(shop, "qwen3_5"))
    adapted = peft.get_peft_model(text_only, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained("earlier")
    shop.write(rows := texts(1))
    ids, run = torch.tensor([text_rows(rows)[0][0]]), shop.train({"adapter.start_from": "earlier"})
    assert run.losses[0] == pytest.approx(adapted(ids, labels=ids).loss.item(), abs=1e-5)
    assert all(".language_model." in name for name in run.weights)
    assert "language_model" in peft.PeftConfig.from_pretrained(run.run.final).target_modules


def test_an_adapter_with_added_tokens_is_the_trained_model_where_each_layer_has_an_embedding_too(shop, moro):
    config = transformers.AutoConfig.from_pretrained(base := use(shop, "gemma4"))
    config.text_config.update({"vocab_size": 259, "vocab_size_per_layer_input": 259, "pad_token_id": 0})
    write_model(base, transformers.AutoModelForImageTextToText.from_config(config))
    shop.write([{"text": "A <|fig|> fell."}])
    run, ids = shop.train({"model.special_tokens": ["<|fig|>"]}), torch.tensor([[40, 259, 41]])
    assert moro("export run merged --merge").code == 0
    adapted, merged = (loaded_as_its_card_says(each) for each in (run.run.final, shop.folder / "merged"))
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(input_ids=ids).logits, rtol=0, atol=1e-3)


def test_a_model_in_fp8_is_not_quantized_again(shop):
    config = json.loads((path := use(shop, "llama") / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    assert "cannot be quantized again" in shop.train({"model.quantization": "nf4"}).finished["message"]


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe"])
def test_experts_are_adapted_and_go_without_dropout_with_a_notice(shop, model_type):
    use(shop, model_type)
    run = shop.train({"adapter.dropout": 0.3})
    assert any("experts" in name and "lora_B" in name and each.any() for name, each in run.weights.items())
    assert not any(".router." in name or ".gate." in name for name in run.weights)
    assert "The adapters of the experts (down_proj, gate_up_proj) go without dropout" in run.log
    assert run.losses[1] != shop.train(name="without").losses[1]


@pytest.mark.parametrize(
    ("model_type", "target", "why"),
    [("mamba2", "out_proj", "Mamba's kernels would pass by"), ("laguna", "up_proj", "peft could not load")],
)
def test_a_named_layer_whose_adapter_would_be_lost_is_refused(shop, model_type, target, why):
    use(shop, model_type)
    finished = shop.train({"adapter.target_modules": [target]}).finished
    assert finished["exit_code"] == 2 and why in finished["message"]


def test_adapters_on_one_shared_weight_are_not_merged(shop, moro):
    use(shop, "zamba")
    shop.train({"adapter.target_modules": ["q_proj"]})
    refused = moro("export run merged --merge")
    assert refused.code == 2 and "Leave out --merge" in refused.err and not (shop.folder / "merged").exists()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_next"])
def test_convolutions_and_recurrent_layers_carry_nothing_from_row_to_row(shop, model_type, precision):
    use(shop, model_type)
    shop.write(texts(8, length=3))
    shop.settings |= {"training.precision": precision, "training.max_steps": 1}
    together = shop.train({"training.batch_size": 8, "training.gradient_accumulation_steps": 1})
    alone = shop.train({"training.batch_size": 1, "training.gradient_accumulation_steps": 8}, "alone")
    assert "padded, not packed" in together.log
    assert together.column("step", "grad_norm") == pytest.approx(alone.column("step", "grad_norm"), rel=5e-3)
