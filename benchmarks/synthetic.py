"""Data and models that a benchmark can make for itself, with no network."""

import json
import random
from pathlib import Path
from typing import Any

# Each is one token to common tokenizers, after a space.
WORDS = "the of and to in is that for it as with was on be by at from this have or one had not but what all".split()  # noqa: SIM905
# By name: the words of the system prompt, and the range of those in a question and in an answer. A chat template adds
# about 15 tokens.
ROWS = {"short-rows": (0, (30, 110), (50, 190)), "shared-prompt": (292, (25, 55), (28, 58))}
SMOLLM2_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}


def write_rows(folder: Path, name: str, count: int = 1000) -> Path:
    chance, (shared, asked, answered) = random.Random(0), ROWS[name]

    def words(least: int, most: int) -> str:
        return " ".join(chance.choices(WORDS, k=chance.randint(least, most)))

    system = {"system": words(shared, shared)} if shared else {}
    rows = (system | {"prompt": words(*asked), "completion": words(*answered)} for _ in range(count))
    (path := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_model(folder: Path, shape: dict[str, Any], device: str) -> Path:
    """Write a Llama with random weights and SmolLM2's size of vocabulary, and a tokenizer that knows `WORDS`."""
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([" ".join(WORDS * 3)], special_tokens=["<|end|>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<|end|>")
    config = transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, max_position_embeddings=8192, **shape)
    torch.manual_seed(0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if device != "cpu":
        torch.cuda.empty_cache()
    return folder
