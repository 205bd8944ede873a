"""A real Ollama, on a machine of its own, imports a model and answers as plain transformers does."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.by_hand import Plain
from tests.support.models import CHATML, build_model
from tests.support.namespaces import one_machine
from tests.support.warm import MORO
from tests.support.workshop import wait_until

QUESTION, SYSTEM = "I'm sure it's (very) ripe, isn't it?", 'Say """{{ .Prompt }}""" \\ é\t.'
ASK = """
import json, sys, ollama
answer = ollama.chat("bot", json.loads(sys.argv[1]), options={"num_predict": 8})
print(json.dumps([answer.message.content.strip(), answer.prompt_eval_count]))
"""


@pytest.fixture
def beside_ollama(shop):
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama")
    unset = ("OLLAMA_", "HTTP_PROXY", "HTTPS_PROXY")
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith(unset)}
    options = {"env": environment | {"HOME": str(shop.folder)}, "text": True}
    with (
        one_machine() as machine,
        subprocess.Popen([*machine, "ollama", "serve"], stderr=subprocess.DEVNULL, **options) as server,
    ):

        def run(*command):
            return subprocess.run([*machine, *command], capture_output=True, **options)

        try:
            wait_until(lambda: run("ollama", "list").returncode == 0)
            yield run
        finally:
            server.terminate()


def write_model_with_merges(folder):
    """Its tokens depend on the pre-tokenizer, and its answers on the base of its rotary embeddings."""
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|im_start|>", "<|im_end|>"]
    pieces.train_from_iterator([QUESTION], trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token="<|im_end|>", chat_template=CHATML
    )
    tokenizer.save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 50.0}
    build_model(vocab_size=len(tokenizer), eos_token_id=1, hidden_size=64, rope_parameters=rope).save_pretrained(folder)
    return folder


def test_ollama_gets_the_tokens_of_the_training_and_gives_its_answer(shop, beside_ollama):
    shop.write([{"prompt": f"{QUESTION} {row}", "completion": "it's very ripe"} for row in range(8)])
    settings = {"model.name": str(write_model_with_merges(shop.folder / "base")), "dataset.system_prompt": SYSTEM}
    shop.train(
        settings | {"training.max_steps": 40, "training.learning_rate": 1e-2, "adapter.modules_to_save": ["lm_head"]}
    )
    exported = beside_ollama(MORO, "export", "run", "out", "--ollama", "bot")
    assert "as the training would" in exported.stdout and "WARN" not in exported.stdout, exported
    assert "moro-import" not in beside_ollama("ollama", "list").stdout
    assert "llama.rope.freq_base 50" in " ".join(beside_ollama("ollama", "show", "-v", "bot").stdout.split())

    model = Plain(shop.folder / "out")
    for texts, system in (([QUESTION], None), ([QUESTION, "No.", QUESTION], "Be brief.")):
        messages = [{"role": "system", "content": system}] if system else []
        messages += ({"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts))
        answer, tokens = json.loads(beside_ollama(sys.executable, "-c", ASK, json.dumps(messages)).stdout)
        assert tokens == len(model.prompt(*texts, system=system or SYSTEM))
        assert answer == model.answer(*texts, tokens=8, system=system or SYSTEM)[0] == "it's very ripe"
