"""The same conversation in simpler terms, for a template that refuses it or would drop a part of it."""

import json
from dataclasses import replace
from itertools import takewhile
from typing import Any

from moro_core.data.examples import Conversation
from moro_core.data.rendering.reasoning import Tags, split_off_reasoning
from moro_core.data.turns import Call, Turn


def up_to_the_last_answer(conversation: Conversation) -> Conversation:
    """Cut off what follows the last trained turn. With it, a template would show that turn as history."""
    last = max(index for index, turn in enumerate(conversation.turns) if turn.learned)
    return replace(conversation, turns=conversation.turns[: last + 1])


def reasoning_apart(conversation: Conversation, own_tags: Tags | None) -> Conversation:
    """Take reasoning that is written in an answer's text out of it, for the template to place."""

    def parted(turn: Turn) -> Turn:
        if turn.role != "assistant" or turn.reasoning:
            return turn
        reasoning, content = split_off_reasoning(turn.content, own_tags)
        return replace(turn, reasoning=reasoning, content=content)

    return replace(conversation, turns=tuple(map(parted, conversation.turns)))


def without_words_beside_calls(conversation: Conversation) -> Conversation:
    turns = (replace(turn, content="") if turn.calls else turn for turn in conversation.turns)
    return replace(conversation, turns=tuple(turns))


def one_call_at_a_time(conversation: Conversation) -> Conversation:
    """Give each call a turn of its own, followed by its result. The calls must have been numbered."""
    turns, given, index = list[Turn](), conversation.turns, 0
    while index < len(given):
        turn, index = given[index], index + 1
        results = list(takewhile(lambda each: each.answers, given[index : index + len(turn.calls)]))
        by_id = {result.answers.id: result for result in results if result.answers}
        if len(turn.calls) < 2 or len(results) < len(turn.calls) or by_id.keys() != {call.id for call in turn.calls}:
            turns.append(turn)
            continue
        for call in turn.calls:
            turns += [replace(turn, calls=(call,)), by_id[call.id]]
            turn = replace(turn, content="", reasoning="")
        index += len(results)
    return replace(conversation, turns=tuple(turns))


def calls_numbered(conversation: Conversation, *, afresh: bool) -> Conversation:
    """Give every call an id, and every result that of its call. Mistral's templates want nine letters or digits."""
    turns, count, unanswered = [], 0, list[tuple[Call, Call]]()
    for turn in conversation.turns:
        if turn.calls:
            ids = (
                f"call{count + place:05}" if afresh or not call.id else call.id for place, call in enumerate(turn.calls)
            )
            numbered = tuple(replace(call, id=new) for call, new in zip(turn.calls, ids, strict=True))
            count, unanswered = count + len(numbered), list(zip(turn.calls, numbered, strict=True))
            turn = replace(turn, calls=numbered)
        elif turn.answers and unanswered:
            pair = next((pair for pair in unanswered if _is_answered_by(pair[0], turn.answers)), unanswered[0])
            unanswered.remove(pair)
            turn = replace(turn, answers=pair[1])
        turns.append(turn)
    return replace(conversation, turns=tuple(turns))


def _is_answered_by(call: Call, result: Call) -> bool:
    return call.id == result.id if call.id and result.id else call.name == result.name


def tools_as_text(conversation: Conversation) -> Conversation:
    """Write tools and calls as text, in the tags of Qwen and Hermes models, which inference servers can parse."""
    turns: list[Turn] = []
    for before, turn in zip((None, *conversation.turns), conversation.turns, strict=False):
        if turn.role == "tool":
            earlier = [turns.pop().content] if before and before.role == "tool" else []
            turn = Turn("user", "\n".join([*earlier, _tagged("tool_response", turn.content)]))
        elif turn.calls:
            calls = (
                _tagged("tool_call", _json({"name": each.name, "arguments": each.arguments})) for each in turn.calls
            )
            turn = replace(turn, content="\n".join(filter(None, [turn.content, *calls])), calls=())
        turns.append(turn)
    return tools_in_the_system_message(replace(conversation, turns=tuple(turns)))


def tools_in_the_system_message(conversation: Conversation) -> Conversation:
    if not conversation.tools:
        return conversation
    turns = list(conversation.turns)
    tools = "You can call these tools:\n" + _tagged("tools", "\n".join(map(_json, conversation.tools)))
    system = turns.pop(0).content if turns[0].role == "system" else ""
    return replace(conversation, turns=(Turn("system", _together(system, tools)), *turns), tools=())


def roles_alternating(conversation: Conversation) -> Conversation:
    """Make system messages the user's, and merge neighbours of one role."""
    turns: list[Turn] = []
    for turn in conversation.turns:
        turn = replace(turn, role="user") if turn.role == "system" else turn
        if turns and turn.role != "tool" and (turns[-1].role, turns[-1].learned) == (turn.role, turn.learned):
            before = turns.pop()
            content, reasoning = _together(before.content, turn.content), _together(before.reasoning, turn.reasoning)
            turn = replace(turn, content=content, reasoning=reasoning, calls=before.calls + turn.calls)
        turns.append(turn)
    return replace(conversation, turns=tuple(turns))


def _together(one: str, other: str) -> str:
    return "\n\n".join(filter(None, [one, other]))


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
