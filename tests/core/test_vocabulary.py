"""Stop tokens, borrowed chat templates, added tokens and untrained embeddings, judged with plain transformers."""

import json
from base64 import b64encode

import pytest
import torch
import transformers

from moro_core.model import loading
from tests.support.models import CHATML, build_model, byte_tokenizer, loaded_as_its_card_says, write_model
from tests.support.reading import chat
from tests.support.workshop import assert_same_gradients

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
QUESTION = [{"role": "user", "content": "Ripe?"}]
UNTIL_IT_KNOWS = {"training.max_steps": 50, "training.learning_rate": 0.02, "training.warmup_steps": 0}


@pytest.fixture(autouse=True)
def _chats(shop):
    shop.write([chat(("user", question), ("assistant", "Yes.")) for question in ("Ripe?", "Sweet?", "Soft?", "Red?")])
    shop.settings["training.max_steps"] = 2


def base_model(shop, template, *, is_tied=False, blank=()):
    """A model whose texts end with <s>, and not with the token that ends a turn."""
    model = build_model(num_hidden_layers=1, eos_token_id=258, initializer_range=0.1, tie_word_embeddings=is_tied)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[list(blank)] = 0
    folder = write_model(shop.folder / "base", model)
    (folder / "chat_template.jinja").unlink()
    tokenizer = byte_tokenizer(template)
    tokenizer.eos_token = "<s>"
    tokenizer.save_pretrained(folder)
    shop.settings["model.name"] = str(folder)
    return folder


def lender(shop):
    tokenizer = byte_tokenizer(TURNS)
    tokenizer.add_tokens(["<|unused|>", "<|turn|>", "<|over|>"], special_tokens=True)
    tokenizer.save_pretrained(shop.folder / "lender")
    return str(shop.folder / "lender")


def answer_of(folder):
    model = loaded_as_its_card_says(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :])


def answers(shop, moro, run):
    assert run.finished["status"] == "done", run.log
    assert moro("export run merged --merge").code == 0
    return {answer_of(run.run.final), answer_of(shop.folder / "merged")}


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_untrained_rows_are_trained_and_the_model_stops_at_the_token_that_it_learned(shop, moro, is_tied):
    base_model(shop, CHATML, is_tied=is_tied, blank=[256, 257])
    run = shop.train(UNTIL_IT_KNOWS)
    assert "The untrained embeddings of <|im_start|>, <|im_end|> are trained too" in run.log
    assert answers(shop, moro, run) == {"Yes.<|im_end|>"}
    assert transformers.GenerationConfig.from_pretrained(shop.folder / "merged").eos_token_id == [258, 257]


def test_the_rows_learn_faster_than_the_adapter(shop):
    head = transformers.AutoModelForCausalLM.from_pretrained(base_model(shop, CHATML, blank=[257])).lm_head.weight
    weights = shop.train(
        {"training.max_steps": 1, "training.warmup_steps": 0, "training.lr_scheduler": "constant"}
    ).weights
    [row] = next(each for name, each in weights.items() if "lm_head" in name)
    lora = next(each for name, each in weights.items() if "lora_B" in name)
    assert [(row - head[258]).abs().max().item(), lora.abs().max().item()] == pytest.approx([0.03, 0.001], rel=0.01)


def test_the_unused_head_row_of_a_token_that_is_only_read_is_no_reason_to_train_or_reset_it(shop):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder := base_model(shop, CHATML))
    model.lm_head.weight.data[256] = 0
    model.save_pretrained(folder)
    assert all("lora_" in name for name in shop.train().weights)
    written = shop.train({"dataset.train_on_prompt": True, "adapter.type": "none"}, "written")
    assert "embeddings of <|im_start|> are trained" in written.log
    before = model.model.embed_tokens.weight[256]
    torch.testing.assert_close(written.weights["model.embed_tokens.weight"][256], before, rtol=0, atol=0.01)


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_trained_rows_get_the_gradient_that_peft_gives_them(shop, monkeypatch, is_tied):
    base_model(shop, CHATML, is_tied=is_tied, blank=[256, 257])
    lean = shop.train({"training.max_steps": 4})
    monkeypatch.setattr(loading, "avoid_copies_of_the_embedding", lambda _: None)
    assert_same_gradients(lean, shop.train({"training.max_steps": 4}, "peft"))


@pytest.mark.parametrize("saved", [[], ["lm_head"], ["embed_tokens"], ["norm"]], ids=str)
def test_rows_and_layers_that_are_trained_beside_the_adapter_work_in_half_precision(shop, saved):
    base_model(shop, CHATML, blank=[256, 257])
    half = shop.train({"adapter.modules_to_save": saved, "training.precision": "bf16"})
    assert half.losses == pytest.approx(shop.train({"adapter.modules_to_save": saved}, "full").losses, abs=0.03)


def test_untrained_rows_that_the_adapter_cannot_train_are_named_before_the_first_step(shop):
    base_model(shop, CHATML, blank=[257])
    log = shop.train({"adapter.target_modules": ["q_proj", "lm_head"]}).log
    assert log.index("[WARN] <|im_end|>: the model has untrained embeddings") < log.index("Step 1/")


@pytest.mark.parametrize("kind", ["lora", "none"])
def test_another_models_template_comes_with_its_tokens(shop, moro, kind):
    base_model(shop, None)
    run = shop.train(UNTIL_IT_KNOWS | {"model.chat_template": lender(shop), "adapter.type": kind})
    assert answers(shop, moro, run) == {"Yes.<|over|>"}
    added = transformers.AutoTokenizer.from_pretrained(run.run.final).get_added_vocab()
    assert (added["<|turn|>"], added["<|over|>"], "<|unused|>" in added) == (259, 260, False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("turns.jinja", TURNS.encode()),
        ("turns.txt", TURNS.encode("utf-8-sig")),
        ("turns.j2", TURNS.encode("utf-16")),
        ("tokenizer_config.JSON", json.dumps({"chat_template": TURNS}).encode()),
    ],
    ids=["plain", "with a byte order mark", "UTF-16", "JSON"],
)
def test_a_template_from_a_file_and_added_tokens_are_in_the_export(shop, name, content):
    (shop.folder / name).write_bytes(content)
    run = shop.train({"model.chat_template": name, "model.special_tokens": ["<|turn|>", "<|over|>"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.run.final)
    assert (tokenizer.chat_template, tokenizer.encode("<|turn|><|over|>")) == (TURNS, [259, 260])
    assert 260 in transformers.GenerationConfig.from_pretrained(run.run.final).eos_token_id
    assert run.column("step", "target_tokens")[0] == 4 * (len("Yes.") + 1)


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("turns.jinja", "\n{% for m in messages %}", "is not valid Jinja, in line 2"),
        ("turns.jinja", "Just words.", "does not show a conversation's messages"),
        ("turns.jinja", "{{ raise_exception('No.') }}", "fails on a question and its answer: No."),
        ("empty.jinja", "", "does not show a conversation's messages"),
        ("config.json", "{}", "is not JSON with a key chat_template"),
    ],
)
def test_a_file_that_is_no_template_is_refused_by_name(shop, moro, name, content, why):
    (shop.folder / name).write_text(content)
    shop.config({"model.chat_template": name})
    refused = moro("data")
    assert refused.code == 2 and "model.chat_template" in refused.err and why in " ".join(refused.err.split())


def test_a_changed_template_is_refused_on_resuming_and_in_an_export(shop, moro):
    (template := shop.folder / "turns.jinja").write_text(TURNS)
    shop.settings |= {"model.chat_template": str(template), "training.max_steps": 4}
    shop.train(stop_after=2)
    template.write_text(TURNS.replace(":", "="))
    assert "has changed since the run began" in moro("export run out").err
    assert "model.chat_template" in shop.train().finished["message"]


def test_mistrals_own_tokenizer_file_beside_the_usual_one_changes_nothing(shop):
    folder = write_model(shop.folder / "mistral", kind="mistral")
    without = shop.train({"model.name": str(folder)}, "without")
    pieces = [
        {"rank": byte, "token_bytes": b64encode(bytes([byte])).decode(), "token_str": None} for byte in range(256)
    ]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 296, "default_num_special_tokens": 40}
    (folder / "tekken.json").write_text(
        json.dumps({"config": {"pattern": ".", "version": "v3", **sizes}, "vocab": pieces})
    )
    assert shop.train({"model.name": str(folder)}).losses == without.losses


def test_saving_the_embedding_whole_keeps_it_tied_to_the_head(shop, moro):
    before = transformers.AutoModelForCausalLM.from_pretrained(base_model(shop, CHATML, is_tied=True))
    shop.train({"adapter.modules_to_save": ["embed_tokens"]})
    assert moro("export run merged --merge").code == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(shop.folder / "merged")
    assert torch.equal(merged.lm_head.weight, merged.model.embed_tokens.weight)
    assert not torch.equal(merged.lm_head.weight, before.lm_head.weight)
