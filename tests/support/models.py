"""Tiny real models, with one token for each byte so that a test can count tokens by eye."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "pad_token_id": None, "sliding_window": 8},
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {},
}


def byte_tokenizer(template=CHATML, **options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    pieces.add_special_tokens(["<|im_start|>", "<|im_end|>", "<s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template, **options
    )


def build_model(kind="llama", seed=0, **overrides):
    shape = {
        "vocab_size": 259,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        "bos_token_id": None,
        "eos_token_id": 257,
    }
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shape | overrides))


def write_model(folder, model=None, **options):
    transformers.logging.disable_progress_bar()
    (model or build_model(**options)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def loaded_as_its_card_says(folder):
    code, names = (folder / "README.md").read_text().split("```python")[1].split("```")[0], {}
    exec(code.replace("path/to/this/folder", str(folder)), names)
    return names["model"]


def trained_model(texts, **shape):
    """A model that has learned `texts`, and so has something to lose."""
    model, tokenizer = build_model(**shape), byte_tokenizer()
    ids = torch.tensor(tokenizer.encode("<|im_end|>".join(texts)))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for starts in torch.randint(len(ids) - 32, (120, 8)):
        batch = torch.stack([ids[start : start + 32] for start in starts])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def write_family(folder, family):
    return write_model(folder, kind=family, **FAMILIES[family])
