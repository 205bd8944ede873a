"""What `moro export --ollama` writes. `tests/e2e/test_ollama.py` has a real Ollama import it."""

import json
import shutil

import pytest

from moro_core.data.prompts import Prompter
from moro_core.data.turns import Turn
from moro_core.export.modelfile import OllamaTemplate
from tests.support.models import write_family, write_model
from tests.support.reading import published_templates, published_tokenizer

TURNS = [Turn(role, f"Text {place}.") for place, role in enumerate(["system", *["user", "assistant"] * 3, "user"])]


@pytest.fixture(autouse=True)
def _without_ollama(monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **options: None if name == "ollama" else which(name, **options))


@pytest.mark.parametrize("name", published_templates()[::9])
def test_a_template_is_carried_over_or_its_difference_is_named(name):
    prompter = Prompter(published_tokenizer(name), [], None)
    template = OllamaTemplate(prompter)
    assert template.text(TURNS[1:2]) == prompter.text(TURNS[1:2])
    if not any("cannot be carried over" in each for each in template.shortcomings()):
        assert template.text(TURNS[1:]) == prompter.text(TURNS[1:])


def test_without_ollama_the_folder_is_ready_and_the_last_command_is_printed(shop, moro):
    base = write_model(shop.folder / "base", rope_parameters={"rope_type": "default", "rope_theta": 123456.0})
    shop.train({"model.name": str(base), "training.max_steps": 1, "dataset.system_prompt": 'Say """{{ .X }}"""'})
    result = moro("export run out --ollama bot --quantize q8_0")
    assert result.code == 0
    assert result.out.splitlines()[-1] == f"ollama create bot -f {shop.folder}/out/Modelfile --quantize q8_0"
    assert json.loads((shop.folder / "out" / "config.json").read_text())["rope_theta"] == 123456
    modelfile = (shop.folder / "out" / "Modelfile").read_text()
    assert modelfile.count('"""') == 2 and 'PARAMETER stop "<|im_end|>"' in modelfile


def test_an_architecture_or_a_template_that_cannot_be_carried_over_is_named(shop, moro):
    shop.train({"model.name": str(write_family(shop.folder / "gpt2", "gpt2")), "training.max_steps": 1})
    assert "cannot import GPT2LMHeadModel" in moro("export run out --ollama bot").out

    (shouting := shop.folder / "loud.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ m.content if m.role == 'user' }}<|im_end|>{% endfor %}"
    )
    shop.train({"model.chat_template": str(shouting), "training.max_steps": 1}, "loud")
    refusal = moro("export loud refused --ollama bot")
    assert refusal.code == 2 and "chat template" in refusal.err and not (shop.folder / "refused").exists()


@pytest.mark.parametrize("flags", ["--ollama=-f", "--ollama a;b", "--quantize q8_0", "--ollama bot --quantize q3"])
def test_bad_flags_are_refused_before_any_work(moro, flags):
    refusal = moro(f"export no-such-run out {flags}")
    assert refusal.code == 2 and ("--ollama" in refusal.err or "--quantize" in refusal.err)
