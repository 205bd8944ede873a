"""The demo's model. Its layers are very wide for their size, so a long sample needs real memory and little time."""

from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from moro_core.device.host import resident_mb, trim_heap

_END = "<|end|>"
_SHAPE = {"hidden_size": 64, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 2}


def write_model(folder: Path, texts: list[str], **shape: int) -> None:
    transformers.logging.disable_progress_bar()
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, vocab_size=640, special_tokens=[_END], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token=_END)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        **_SHAPE | shape,
        max_position_embeddings=16384,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def resting_mb(folder: Path, device: str) -> float:
    """Return what the process holds once the libraries are paged in, which differs widely between builds of torch."""
    if device != "cpu" and torch.cuda.is_available():
        return 0.0
    import peft  # noqa: F401 (the trainer imports it)

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder))
    ids = torch.zeros((2, 32), dtype=torch.int64)
    model(input_ids=ids, labels=ids).loss.backward()
    del model
    trim_heap()
    return resident_mb()
