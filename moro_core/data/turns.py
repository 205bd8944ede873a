"""A list of messages, in any of its dialects, to turns."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from moro_core.data.columns import plain_name
from moro_core.data.json_values import embedded
from moro_core.data.rows import Unusable, Unwanted

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_UNDECODED = re.compile("[\ud800-\udfff]")  # what `surrogateescape` leaves of a byte that the encoding lacks
_MEDIA = re.compile("image|video|audio|file|document")
# With the words that Excel writes in other languages.
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "wahr", "vrai", "verdadero", "vero", "verdadeiro"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "falsch", "faux", "falso"), False),
}
_CONTENT = ("content", "value", "text", "refusal")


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


def as_text(value: Any, name: str) -> str:
    """Return a value as text, which is empty for a missing one."""
    if isinstance(value, str):
        if not value.isascii() and _UNDECODED.search(value):
            raise Unusable(f"{name} has bytes that are not text. Save the file as UTF-8, or set dataset.encoding.")
        return value if value.strip() else ""
    if isinstance(value, dict | list):
        raise Unusable(f"{name} should be text, but is {'a list' if isinstance(value, list) else 'an object'}.")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def truth(value: Any) -> bool | None:
    return _TRUTH.get(str(value).strip().lower()) if isinstance(value, int | float | str) else None


def read_turns(messages: Any, column: str) -> list[Turn]:
    messages = embedded(messages, column)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Unusable(f'{column} should be a list, like [{{"role": "user", "content": "..."}}, ...].')
    turns: list[Turn] = []
    for number, message in enumerate(messages, start=1):
        turn = _turn(
            {plain_name(key): value for key, value in message.items() if value is not None}, f"message {number}"
        )
        if turns and _only_adds_calls(turn, turns[-1]):
            turns[-1] = replace(turns[-1], calls=turns[-1].calls + turn.calls)
        else:
            turns.append(turn)
    return turns


def read_tools(tools: Any, column: str) -> tuple[dict[str, Any], ...]:
    """Return a row's tools in the form that chat templates take."""
    tools = embedded(tools, column) if str(tools or "").strip() else []
    definitions = [_unwrapped(embedded(tool, column)) for tool in _as_list(tools)]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in definitions):
        raise Unusable(f"{column} should be a list of functions, each with a name.")
    return tuple({"type": "function", "function": _plain(each, column)} for each in definitions)


def _only_adds_calls(turn: Turn, before: Turn) -> bool:
    """Return whether a turn only adds calls to the one before, as in ShareGPT, where each call is a message."""
    is_bare = bool(turn.calls) and not turn.content and not turn.reasoning
    return is_bare and before.role == "assistant" and before.learned == turn.learned


def _turn(message: dict[str, Any], name: str) -> Turn:
    given = _first(message, "role", "from")
    role = _ROLES.get(plain_name(given)) if isinstance(given, str) else None
    if role is None:
        said = f"the role {str(given)[:40]}" if given else f"no role, only {', '.join(message)[:80] or 'nothing'}"
        raise Unusable(f"{name} has {said}. The roles are system, user, assistant and tool.")
    if any(message.get(key) for key in ("images", "image", "audio")):
        raise Unwanted(f"{name} has an image or a sound, and moro trains on text.")
    content = _first(message, *_CONTENT)
    others = message.keys() - {"role", "from", "name"}
    if role in {"system", "user"} and others and not message.keys() & _CONTENT:
        raise Unusable(f"{name} has no content, only {', '.join(sorted(others))[:80]}.")
    if role == "call":
        return Turn("assistant", "", _is_learned(message, name), calls=_calls(embedded(content, name), name))
    if role == "tool":
        call = Call(as_text(message.get("name"), name), {}, as_text(message.get("tool_call_id"), name))
        return Turn(role, _result(content, name), answers=call)
    text, thoughts = _parts(content, name)
    if role == "assistant":
        reasoning = as_text(_first(message, "reasoning_content", "reasoning", "thinking"), f"the reasoning of {name}")
        calls = _calls(message.get("tool_calls") or message.get("function_call") or [], name)
        is_learned = _is_learned(message, name) and bool(text or reasoning or thoughts or calls)
        return Turn(role, text, is_learned, reasoning or thoughts, calls)
    if role == "user" and not text:
        raise Unusable(f"the content of {name} is empty. Fill it in, or remove the row.")
    return Turn(role, text)


def _parts(content: Any, name: str) -> tuple[str, str]:
    """Return a message's text and its reasoning."""
    if not isinstance(content, list | dict):
        return as_text(content, f"the content of {name}"), ""
    texts, thoughts, parts = [], [], _as_list(content)
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        is_a_part = "type" in fields or len(fields) <= 1 if isinstance(part, dict) else len(parts) == 1
        if not is_a_part:
            raise Unusable(f"the content of {name} should be text, or parts with a type. Write other JSON as a string.")
        kind = str(fields.get("type") or next(iter(fields), "text"))
        if _MEDIA.search(kind):
            raise Unwanted(f"{name} has a part of type {kind[:40]}, and moro trains on text.")
        if kind in {"thinking", "reasoning"}:
            thoughts.append(_first(fields, kind, "text"))
        elif kind in {"text", "input_text", "output_text", "refusal"}:
            texts.append(_first(fields, "text", "refusal", "content", "value"))
        else:
            raise Unusable(f"{name} has a part of type {kind[:40]}, which moro does not read.")
    return _joined(texts, name), _joined(thoughts, name)


def _joined(parts: list[Any], name: str) -> str:
    return as_text("".join(part if isinstance(part, str) else as_text(part, name) for part in parts), name)


def _result(content: Any, name: str) -> str:
    """Return a tool's answer as text. It may be any JSON value, and a list of parts is only one of them."""
    if not isinstance(content, list | dict):
        return as_text(content, name)
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in _as_list(content)]
    if isinstance(content, list) and kinds and all(re.fullmatch(r"text|(image|video)(_url)?", kind) for kind in kinds):
        return _parts(content, name)[0]
    return as_text(json.dumps(content, ensure_ascii=False), name)


def _calls(given: Any, name: str) -> tuple[Call, ...]:
    calls = []
    for each in _as_list(embedded(given, f"a tool call in {name}")):
        function = _unwrapped(each)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
            raise Unusable(f"a tool call in {name} has no name.")
        arguments = embedded(_first(function, "arguments", "parameters", "args") or {}, f"a call's arguments in {name}")
        if not isinstance(arguments, dict):
            raise Unusable(f"a call's arguments in {name} should be an object.")
        calls.append(Call(as_text(function["name"], name), _plain(arguments, name), as_text(each.get("id"), name)))
    return tuple(calls)


def _is_learned(message: Mapping[str, Any], name: str) -> bool:
    for key in ("weight", "loss", "loss_mask", "train", "training", "trainable"):
        if key in message:
            if (is_learned := truth(message[key])) is None:
                raise Unusable(
                    f"the {key} of {name} is {str(message[key])[:40]}. A turn is trained or not: write 1 or 0."
                )
            return is_learned
    return truth(message.get("label")) is not False


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _unwrapped(value: Any) -> Any:
    return value["function"] if isinstance(value, dict) and isinstance(value.get("function"), dict) else value


def _plain(value: Any, name: str) -> Any:
    """Return a value in only the built-in types, which is all that a template may see."""
    return json.loads(as_text(json.dumps(value, ensure_ascii=False), name))
