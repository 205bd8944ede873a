"""A Modelfile under which Ollama prompts a model as its training did.

Ollama's templates are Go's, and a chat template is a Jinja program that cannot be translated. So moro renders a few
conversations, and takes the text that stands between one role's message and the next.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from moro_core.data.prompts import Prompter, without_history
from moro_core.data.rows import Unusable
from moro_core.data.turns import Turn
from moro_core.errors import BadInput

_USUAL_CONTEXT = 4096  # Ollama's; it drops the start of a longer prompt without a word
_OTHERWISE = "\n\n"
_KINDS_OF_CONVERSATION = {
    "a system prompt": ("system", "user"),
    "several turns": ("user", "assistant", "user", "assistant", "user"),
    "a system prompt and several turns": ("system", "user", "assistant", "user"),
}

Roles = tuple[str, str]
"""Those of two messages that follow each other. `start` comes before the first, and `end` after the last."""


class OllamaTemplate:
    """The texts that a chat template puts around messages."""

    def __init__(self, prompter: Prompter, added_by_ollama: str = "") -> None:
        """`added_by_ollama` is the token that it puts before every prompt, if any."""
        self._prompter, self._added = prompter, added_by_ollama
        self._between: dict[Roles, str] = {}
        for roles in (("user",), ("system", "user"), ("user", "assistant", "user")):
            self._between = self._found_in(_conversation(roles)) | self._between
        if ("start", "user") not in self._between:
            raise BadInput(
                "Nothing was exported: the chat template changes or repeats a message, which Ollama's cannot. "
                "Leave out --ollama, and serve the model with its own template, as llama.cpp and vLLM do."
            )

    def in_go(self) -> str:
        """Return the template in Go's syntax. All text is in string literals, so none of it is taken for code."""
        before_a_message: list[str] = []
        for (before, role), text in self._between.items():
            if role != "end":
                keyword = "else if" if before_a_message else "if"
                before_a_message += [f'{keyword} eq $roles "{before} {role}"', _literal(text)]
        before_a_message += ["else", _literal(_OTHERWISE), "end"]
        message = ['$roles := print $before " " .Role', *before_a_message, ".Content", "$before = .Role"]
        if self._prompter.has_no_turns:  # only the system prompt and the last message
            message = ['if or (eq .Role "system") (eq (len (slice $.Messages $place)) 1)', *message, "end"]
        ending = ['if ne $before "assistant"', _literal(self._between["user", "end"]), "end"]
        actions = ['$before := "start"', "range $place, $_ := .Messages", *message, "end", *ending]
        return "\n".join("{{- " + action + " }}" for action in actions)

    def text(self, turns: Sequence[Turn]) -> str:
        """Return the prompt that Ollama makes of a conversation."""
        if self._prompter.has_no_turns:
            turns = without_history(turns)
        roles = pairwise(["start", *(turn.role for turn in turns), "end"])
        contents = [*(turn.content for turn in turns), ""]
        return "".join(self._between.get(pair, _OTHERWISE) + text for pair, text in zip(roles, contents, strict=True))

    def shortcomings(self) -> Iterator[str]:
        """Yield each way in which Ollama's prompts differ from the training's."""
        for kind, roles in _KINDS_OF_CONVERSATION.items():
            if (trained := self._trained_text(turns := _conversation(roles))) and trained != self.text(turns):
                yield f"With {kind}, the chat template cannot be carried over, and Ollama's prompt differs from it"
        if self._trained_text([Turn("user", " a ")]) != self.text([Turn("user", " a ")]):
            yield "The chat template trims white space around a message, and Ollama does not: send messages trimmed"
        if self._prompter.knows_tools:
            yield "Tools are not carried over, since Ollama would write their JSON in another form than was trained"

    def _found_in(self, turns: Sequence[Turn]) -> dict[Roles, str]:
        """Return the texts around these turns, or none unless each turn is shown once, and in its order."""
        pieces = re.split(r"(moro_message_\d)", self._trained_text(turns))
        if pieces[1::2] != [turn.content for turn in turns]:
            return {}
        return dict(zip(pairwise(["start", *(turn.role for turn in turns), "end"]), pieces[::2], strict=True))

    def _trained_text(self, turns: Sequence[Turn]) -> str:
        with suppress(Unusable):
            return self._prompter.text(turns).removeprefix(self._added)
        return ""


def modelfile(template: OllamaTemplate, stop_tokens: Sequence[str], generation: dict[str, Any], tokens: int) -> str:
    """Return a Modelfile for the folder that it is in. `tokens` is the length of a long training sample."""
    parameters: dict[str, object] = {
        "temperature": generation.get("temperature", 1) if generation.get("do_sample") else 0,
        "repeat_penalty": generation.get("repetition_penalty") or 1,  # Ollama's own 1.1 changes greedy answers too
    }
    if generation.get("do_sample"):
        parameters |= {"top_k": generation.get("top_k", 50), "top_p": generation.get("top_p", 1)}
    if 2 * tokens > _USUAL_CONTEXT:
        parameters["num_ctx"] = 2 ** (2 * tokens - 1).bit_length()
    lines = [
        "FROM .",
        f'TEMPLATE """{template.in_go()}"""',
        *(f'PARAMETER stop "{token}"' for token in stop_tokens if token.isprintable() and '"' not in token),
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
    ]
    return "".join(f"{line}\n" for line in lines)


def _conversation(roles: Sequence[str]) -> list[Turn]:
    return [Turn(role, f"moro_message_{place}") for place, role in enumerate(roles)]


def _literal(text: str) -> str:
    """Return a Go string. A Modelfile would end at three quotes, and drops what is not printable."""

    def escaped(character: str) -> str:
        if character in '"\\' or not character.isprintable():
            return {"\n": r"\n", "\\": r"\\", '"': r"\x22"}.get(character, rf"\U{ord(character):08x}")
        return character

    return f'"{"".join(map(escaped, text))}"'
