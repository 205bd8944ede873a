"""A tokenizer with one token for each byte, for looking at data before a model is chosen."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


class ByteTokens:
    """A tokenizer of bytes, with as much of transformers' interface as `Encoder` uses."""

    eos_token, bos_token_id, chat_template, is_fast = "<|end|>", None, None, True

    def __init__(self) -> None:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([self.eos_token])
        self.backend_tokenizer, self.eos_token_id = backend, backend.token_to_id(self.eos_token)
        self.added_tokens_decoder, self.all_special_ids = backend.get_added_tokens_decoder(), [self.eos_token_id]
        self.special_tokens_map = {"eos_token": self.eos_token}
