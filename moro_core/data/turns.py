"""A list of messages, in any of its dialects, to turns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from moro_core.data.columns import plain_keys, plain_name
from moro_core.data.json_values import as_list, as_text, built_in, embedded, first_of, truth
from moro_core.data.parts import Part, has_results, joined, read_parts, result_text
from moro_core.data.rows import Unusable, Unwanted

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_CONTENT = ("content", "value", "text", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call")
# Whether a turn is trained: the first key of each group that it has counts, and a 0 in either group decides.
_MARKS = (
    ("weight", "loss", "loss_mask", "train", "training", "trainable"),
    ("loss_weight", "loss_scale", "step_loss_mask"),
)
_MARKED_SPANS = ("train_detail", "training_detail", "reasoning_train_detail", "reasoning_training_detail")  # Axolotl


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Turn:
    role: str  # system, user, assistant or tool
    content: str
    learned: bool = False
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    answers: Call | None = None  # for a tool's result: the name and id of its call, as far as they are given


def read_turns(messages: Any, column: str) -> list[Turn]:
    messages = embedded(messages, column)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Unusable(f'{column} should be a list, like [{{"role": "user", "content": "..."}}, ...].')
    turns: list[Turn] = []
    for number, message in enumerate(map(plain_keys, messages), start=1):
        name = f"message {number}"
        for turn in _turns(_from_gemini(message, column, name), name):
            if turns and _only_adds_calls(turn, turns[-1]):
                turns[-1] = replace(turns[-1], calls=turns[-1].calls + turn.calls)
            else:
                turns.append(turn)
    return turns


def is_a_message(value: Any) -> bool:
    return _role(plain_keys(value)) is not None and bool(value.keys() & {*_CONTENT, *_CALLS, "parts"})


def _only_adds_calls(turn: Turn, before: Turn) -> bool:
    """Return whether a turn only adds calls to the one before, as in ShareGPT, where each call is a message."""
    is_bare = bool(turn.calls) and not turn.content and not turn.reasoning
    return is_bare and before.role == "assistant" and before.learned == turn.learned


def _from_gemini(message: dict[str, Any], column: str, name: str) -> dict[str, Any]:
    """Give a message that has `parts` a content, and a role if it has none. Any other stays as it is."""
    if "parts" not in message or first_of(message, *_CONTENT) is not None:
        return message
    parts = as_list(message["parts"])
    if plain_name(column) == "contents":  # Gemini's SDK takes bare text for a part
        parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    if not all(isinstance(part, dict) for part in parts):
        return message
    if first_of(message, "role", "from") is None:
        is_the_models = any(part.kind in {"call", "thought"} for part in read_parts(parts, name))
        message = message | {"role": "model" if is_the_models else "user"}
    return message | {"content": parts}


def _role(message: Mapping[str, Any]) -> str | None:
    given = first_of(message, "role", "from")
    return _ROLES.get(plain_name(given)) if isinstance(given, str) else None


def _turns(message: dict[str, Any], name: str) -> list[Turn]:
    """Return the turns of one message. Each result of a tool in it is a turn of its own."""
    role = _role(message)
    if role is None:
        given = first_of(message, "role", "from")
        said = f"the role {str(given)[:40]}" if given else f"no role, only {', '.join(message)[:80] or 'nothing'}"
        raise Unusable(f"{name} has {said}. The roles are system, user, assistant and tool.")
    if any(message.get(key) for key in ("images", "image", "audio")):
        raise Unwanted(f"{name} has an image or a sound, and moro trains on text.")
    content = first_of(message, *_CONTENT)
    others = message.keys() - {"role", "from", "name"}
    if role in {"system", "user"} and others and not message.keys() & _CONTENT:
        raise Unusable(f"{name} has no content, only {', '.join(sorted(others))[:80]}.")
    if role == "call":
        return [Turn("assistant", "", _is_learned(message, [], name), calls=_calls(embedded(content, name), name))]
    if role == "tool" and not has_results(content):
        return [_result(message, {"content": result_text(content, name)}, name)]
    if isinstance(content, str) and len(message) == 2 and (text := as_text(content, f"the content of {name}")):
        return [Turn(role, text, learned=role == "assistant")]  # only a role and text, as most are: the quick way
    parts = read_parts(content, name)
    return _answers(message, parts, name) if role == "assistant" else _prompts(role, message, parts, name)


def _prompts(role: str, message: dict[str, Any], parts: list[Part], name: str) -> list[Turn]:
    """Return the turns of a message that is not the assistant's."""
    if any(part.kind == "call" for part in parts):
        raise Unusable(f"{name} has a tool call, but is not the assistant's. Correct its role.")
    results = [_result(message, part.value, name) for part in parts if part.kind == "result"]
    text = joined(parts, "text", name)
    if results:  # they come first, since they have to follow their calls
        return [*results, Turn("user", text)] if text else results
    if role == "user" and not text:
        raise Unusable(f"the content of {name} is empty. Fill it in, or remove the row.")
    return [Turn(role, text)]


def _answers(message: dict[str, Any], parts: list[Part], name: str) -> list[Turn]:
    """Return the turns of an assistant's message, which has several if it holds the results of its own calls."""
    turns = []
    for are_results, group in groupby(parts, key=lambda part: part.kind == "result"):
        if are_results:
            turns += [_result({}, part.value, name) for part in group]
        else:
            turns.append(_answer(message, list(group), name))
            message = {key: value for key, value in message.items() if key not in _REASONING + _CALLS}
    return turns or [_answer(message, [], name)]


def _answer(message: dict[str, Any], parts: list[Part], name: str) -> Turn:
    text, thoughts = joined(parts, "text", name), joined(parts, "thought", name)
    reasoning = as_text(first_of(message, *_REASONING), f"the reasoning of {name}") or thoughts
    in_parts = _calls([part.value for part in parts if part.kind == "call"], name)
    beside = _calls(message.get("tool_calls") or message.get("function_call") or [], name)
    calls = in_parts + tuple(call for call in beside if call not in in_parts)  # LangChain writes a call in both places
    is_learned = _is_learned(message, parts, name) and bool(text or reasoning or calls)
    return Turn("assistant", text, is_learned, reasoning, calls)


def _result(message: Mapping[str, Any], result: Mapping[str, Any], name: str) -> Turn:
    """Return a tool's turn. Which call it answers is said by the result, or else by the message that holds it."""
    about = result if first_of(result, "name", "tool_call_id") else message
    call = Call(as_text(about.get("name"), name), {}, as_text(about.get("tool_call_id"), name))
    return Turn("tool", as_text(result["content"], name), answers=call)


def _calls(given: Any, name: str) -> tuple[Call, ...]:
    calls = []
    for each in as_list(embedded(given, f"a tool call in {name}")):
        function = each["function"] if isinstance(each, dict) and isinstance(each.get("function"), dict) else each
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
            raise Unusable(f"a tool call in {name} has no name.")
        written = first_of(function, "arguments", "parameters", "args", "input")
        arguments = embedded(written or {}, f"a call's arguments in {name}")
        if not isinstance(arguments, dict):
            raise Unusable(f"a call's arguments in {name} should be an object.")
        calls.append(Call(as_text(function["name"], name), built_in(arguments, name), as_text(each.get("id"), name)))
    return tuple(calls)


def _is_learned(message: Mapping[str, Any], parts: list[Part], name: str) -> bool:
    """Return whether an answer is trained. Its parts or its spans may say so too, if they agree."""
    whole = _mark(message, name)
    if whole is None:
        whole = truth(message.get("label")) is not False
    spans = [plain_keys(span) for key in _MARKED_SPANS for span in as_list(message.get(key))]
    marks = [_mark(fields, name) for fields in spans or [part.fields for part in parts]]
    verdicts = {whole if mark is None else mark for mark in marks} or {whole}
    if len(verdicts) > 1:
        raise Unusable(f"{name} is marked to be trained only in part. A turn is trained or not: mark all of it 1 or 0.")
    return verdicts.pop()


def _mark(fields: Mapping[str, Any], name: str) -> bool | None:
    """Return whether a message or a part of it is marked to be trained, or None if it has no mark."""
    marks = []
    for group in _MARKS:
        if key := next((key for key in group if key in fields), None):
            if (mark := truth(fields[key])) is None:
                raise Unusable(
                    f"the {key} of {name} is {str(fields[key])[:40]}. A turn is trained or not: write 1 or 0."
                )
            marks.append(mark)
    if truth(fields.get("masked")):  # torchtune
        return False
    return all(marks) if marks else None
