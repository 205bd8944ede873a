"""A model's tokenizer, with the chat template and the tokens that the settings give it."""

import hashlib
import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import transformers
from tokenizers import AddedToken
from transformers.utils import cached_file

from moro_core.charsets import read_text
from moro_core.config.settings import ModelSettings
from moro_core.data.rendering import Renderer
from moro_core.errors import BadInput
from moro_core.model.diagnosis import explained
from moro_core.text import first_line

_PROBE = "Don't  split 12345 naïve ﬁelds:\n\tx = f(y); 你好"
_MOST_TEMPLATE_BYTES = 8 << 20
PROCESSORS_TEMPLATE = "chat_template.json"


class Vocabulary:
    """The tokenizer that a run trains with, and how it differs from the model's own."""

    def __init__(self, model: ModelSettings, saved_in: str | None = None) -> None:
        """`saved_in` is an adapter or a trained model. A tokenizer there takes the place of the model's own."""
        with explained(model):
            self.tokenizer = _load(model)
            if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):  # transformers makes up an empty one
                raise BadInput(f"model.name: {model.name} has no tokenizer. Save one beside its weights.")
            own_size, own_template = len(self.tokenizer), self.tokenizer.chat_template
        saved_size = math.inf
        if saved_in:
            adapter = model.model_copy(update={"name": saved_in, "revision": None})
            with explained(adapter, "adapter.start_from"):
                if file_of(adapter, "tokenizer_config.json"):
                    self.tokenizer = _load(adapter)
                    saved_size = len(self.tokenizer)
        if model.chat_template:
            self._take_template(model)
        self._add([AddedToken(each, special=True, normalized=False) for each in model.special_tokens])
        if len(self.tokenizer) > saved_size:
            raise BadInput(
                "adapter.start_from: its adapter cannot take the new tokens of model.special_tokens or "
                "model.chat_template. Merge it (`moro export RUN DIR --merge`), and name the result in model.name."
            )
        self.new_ids = list(range(own_size, len(self.tokenizer)))
        self.has_own_template = self.tokenizer.chat_template == own_template
        self._own_template = str(own_template)

    @property
    def fingerprint(self) -> str:
        """A checksum of what the tokenizer does, and not of its files, which each release of its library rewrites."""
        tokenizer = self.tokenizer
        special = {name: str(getattr(tokenizer, f"{name}_token")) for name in ("bos", "eos")}
        parts = (tokenizer.get_vocab(), tokenizer.chat_template, special, tokenizer.encode(_PROBE))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens with which the model learns to stop, the end of a text first."""
        return list(self.tokenizer.convert_tokens_to_ids(Renderer(self.tokenizer).stop_tokens))

    def stop_ids_with(self, generation_config: Any) -> list[int]:
        """Return the tokens at which a model's own settings stop, and then those that it learns to stop with."""
        own = generation_config.eos_token_id if generation_config else None
        return list(dict.fromkeys([*(own if isinstance(own, list) else [] if own is None else [own]), *self.stop_ids]))

    def is_new_to_the_model(self, token: int) -> bool:
        """Return whether a token is added, or is part of a chat template that is not the model's own."""
        text, tokenizer = self.tokenizer.convert_ids_to_tokens(token), self.tokenizer
        is_borrowed = text in str(tokenizer.chat_template) and text not in self._own_template
        return token in self.new_ids or (is_borrowed and text not in (tokenizer.bos_token, tokenizer.eos_token))

    def _take_template(self, model: ModelSettings) -> None:
        name = str(model.chat_template)
        if Path(name).is_file():
            self.tokenizer.chat_template = _template_in(Path(name))
        else:
            self._borrow_template(model.model_copy(update={"name": name, "revision": None}))
        templates = Renderer(self.tokenizer).templates
        if not templates or not all(template.shows_answers for template in templates):
            raise BadInput(f"model.chat_template: {name} {self._why_it_shows_no_answer()}")

    def _borrow_template(self, lender: ModelSettings) -> None:
        """Take another model's chat template, and those of its tokens that the template writes."""
        if not Path(lender.name).is_dir() and (Path(lender.name).is_absolute() or "/" not in lender.name):
            raise BadInput(
                f"model.chat_template: {lender.name}: no such file or folder. Name a Jinja file, or a model that has "
                "the template, as OWNER/NAME. Leave it out for the model's own."
            )
        with explained(lender, "model.chat_template"):
            theirs = _load(lender)
        if not theirs.chat_template:
            raise BadInput(f"model.chat_template: {lender.name} has none. Name a model that was tuned to chat.")
        self.tokenizer.chat_template = theirs.chat_template
        written = str(theirs.chat_template) + "".join(each.sample() for each in Renderer(self.tokenizer).templates)
        added = (token for _, token in sorted(theirs.added_tokens_decoder.items()))
        self._add([token for token in added if token.content.strip() and token.content in written])

    def _add(self, tokens: list[AddedToken]) -> None:
        known = self.tokenizer.get_added_vocab()
        self.tokenizer.add_tokens([token for token in tokens if token.content not in known])

    def _why_it_shows_no_answer(self) -> str:
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        try:
            self.tokenizer.apply_chat_template(messages, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            return f"is not valid Jinja, in line {error.lineno}: {error.message}."
        except Exception as error:  # a template is a program, and may raise anything
            return f"fails on a question and its answer: {first_line(error)}"
        return "does not show a conversation's messages. Name a Jinja chat template, or a model that has one."


def file_of(model: ModelSettings, name: str) -> Path | None:
    """Return one of a model's files, from its folder or the Hub, or None if it has no such file."""
    found = cached_file(model.name, name, revision=model.revision, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _load(model: ModelSettings) -> Any:
    # Where mistral-common is installed, transformers would prefer it, and it has neither offsets nor a template.
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        model.name, revision=model.revision, trust_remote_code=model.trust_remote_code, mistral_format=False
    )
    if not tokenizer.chat_template and (path := file_of(model, PROCESSORS_TEMPLATE)):
        tokenizer.chat_template = _template_in(path)
    return tokenizer


def _template_in(path: Path) -> Any:
    """Read a Jinja file, or a JSON file with the key `chat_template`, such as a tokenizer_config.json."""
    try:
        if path.stat().st_size > _MOST_TEMPLATE_BYTES:
            raise BadInput(f"model.chat_template: {path} is too large for a template (the limit is 8 MB).")
        text = read_text(path).replace("\r\n", "\n")
        template = json.loads(text)["chat_template"] if path.suffix.lower() == ".json" else text
        return {each["name"]: each["template"] for each in template} if isinstance(template, list) else str(template)
    except OSError as error:
        raise BadInput(f"model.chat_template: cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise BadInput(f"model.chat_template: {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, KeyError, TypeError):
        raise BadInput(
            f"model.chat_template: {path} is not JSON with a key chat_template. Name a .jinja file."
        ) from None
