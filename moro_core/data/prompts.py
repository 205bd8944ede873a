"""A new conversation as a prompt, in the very form that the training data was given."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moro_core.data.examples import Conversation, Example
from moro_core.data.rendering import Renderer
from moro_core.data.rendering.reasoning import split_off_reasoning
from moro_core.data.rows import Remarks, Skip, Unusable
from moro_core.data.survey import with_system_prompt
from moro_core.data.tokens import Encoder
from moro_core.data.turns import Turn
from moro_core.run.ledger import Origin


class Prompter:
    """Renders a conversation with a stand-in for its next answer, as training would, and cuts that answer off."""

    def __init__(self, tokenizer: Any, trained: Sequence[Example], system_prompt: str | None) -> None:
        """`trained` are some rows of the training data. They tell what the chat template, or its lack, does not."""
        self._tokenizer, self._encoder, self._system_prompt = tokenizer, Encoder(tokenizer), system_prompt
        self._renderer = Renderer(tokenizer)
        conversations = [each for each in trained if isinstance(each, Conversation)]
        has_template = bool(self._renderer.templates)
        self._continues_text = not has_template and bool(trained) and not conversations
        self._takes_pairs = not has_template and _most([each.is_pair for each in conversations])
        thinks = _most([_has_reasoning(each) for each in conversations])
        self._answer = Turn("assistant", "Yes", learned=True, reasoning="Well" if thinks else "")
        self.knows_tools = any(each.tools for each in conversations)

    @property
    def has_no_turns(self) -> bool:
        """Whether the model has learned single texts, so that earlier messages are left out of a prompt."""
        return self._continues_text or self._takes_pairs

    @property
    def depends_on_the_data(self) -> bool:
        templates = self._renderer.templates
        return not templates or templates[0].plain.generation_prompts != templates[0].thinking.generation_prompts

    def ids(self, turns: Sequence[Turn]) -> list[int]:
        """Return the tokens from which the model is to answer the last turn. It may raise `Unusable`."""
        if self._continues_text:
            ids = list(self._tokenizer.encode(_as_plain_text(turns)))
            return ids[:-1] if len(ids) > 1 and ids[-1] == self._tokenizer.eos_token_id else ids
        [encoded] = self._encoder.encode([self._conversation(turns)], Remarks())
        if isinstance(encoded, Skip):
            raise Unusable(encoded.reason)
        return list(encoded.ids[: encoded.last_answer].tolist())

    def text(self, turns: Sequence[Turn]) -> str:
        """Return the same prompt as text, with the token that the tokenizer may put first."""
        text = _as_plain_text(turns)
        if not self._continues_text:
            rendering = self._renderer.render(self._conversation(turns))
            text = rendering.text[: rendering.answers[-1][0]]
        begin = self._tokenizer.bos_token
        return begin + text.removeprefix(begin) if self.ids(turns)[:1] == [self._tokenizer.bos_token_id] else text

    def _conversation(self, turns: Sequence[Turn]) -> Example:
        if self._takes_pairs:
            turns = without_history(turns)
        context = (replace(turn, learned=False) for turn in turns)
        conversation = Conversation(Origin("", 0), (*context, self._answer), is_pair=self._takes_pairs)
        return with_system_prompt(conversation, self._system_prompt)


def without_history(turns: Sequence[Turn]) -> list[Turn]:
    return [*(turn for turn in turns[:-1] if turn.role == "system"), turns[-1]]


def _as_plain_text(turns: Sequence[Turn]) -> str:
    return "\n\n".join(turn.content for turn in without_history(turns))


def _most(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _has_reasoning(conversation: Conversation) -> bool:
    return any(turn.reasoning or split_off_reasoning(turn.content, None)[0] for turn in conversation.turns)
