"""The parts of a message's content, as OpenAI, Anthropic, Amazon Bedrock, Gemini and others write them.

A part names its kind in `type`, as in {"type": "tool_use", "name": ...}, or by its one key, as in {"toolUse": {...}}.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from moro_core.data.columns import plain_keys, plain_name
from moro_core.data.json_values import as_list, as_text, embedded, first_of, parsed_if_json
from moro_core.data.rows import Unusable, Unwanted

_TEXTS = {"text", "input_text", "output_text", "refusal"}
_CALLS = {"tool_use", "tool_call", "function_call", "function"}
_RESULTS = {"tool_result", "tool_response", "function_response", "function_call_output"}
_WITHOUT_TEXT = {"redacted_thinking", "cache_point"}  # encrypted, and a hint for the provider's cache
_MEDIA = re.compile("image|video|audio|file|document|inline_data")
# Keys that say something about a part, and not what kind it is.
_ANNOTATIONS = {"thought", "thought_signature", "cache_control", "video_metadata", "media_resolution", "part_metadata"}
_IDS = ("tool_use_id", "tool_call_id", "call_id", "id")
_NAMES = ("name", "tool_name")
_OUTPUTS = ("content", "output", "result", "response", "text", "value")
_ABOUT_A_RESULT = {*_IDS, *_NAMES, *_RESULTS, *_ANNOTATIONS, "type", "is_error", "status"}


@dataclass(frozen=True)
class Part:
    kind: Literal["text", "thought", "call", "result"]
    value: Any  # text; or a call or a tool's message, with OpenAI's keys
    fields: dict[str, Any]  # as they were given, since they may say whether the part is trained


def read_parts(content: Any, name: str) -> list[Part]:
    if not isinstance(content, list | dict):
        return [Part("text", as_text(content, f"the content of {name}"), {})]
    given, parts = as_list(content), []
    for each in given:
        fields = plain_keys(each) if isinstance(each, dict) else {"text": each}
        kind = _kind(fields)
        if kind is None or (not isinstance(each, dict) and len(given) > 1):
            raise Unusable(f"the content of {name} should be text, or parts with a type. Write other JSON as a string.")
        if kind not in _WITHOUT_TEXT:
            parts.append(_part(kind, fields, name))
    return parts


def joined(parts: list[Part], kind: str, name: str) -> str:
    """Return the text of the parts of one kind."""
    values = (part.value for part in parts if part.kind == kind)
    return as_text("".join(value if isinstance(value, str) else as_text(value, name) for value in values), name)


def has_results(content: Any) -> bool:
    return any(isinstance(part, dict) and _kind(plain_keys(part)) in _RESULTS for part in as_list(content))


def result_text(content: Any, name: str) -> str:
    """Return a tool's answer as text. It may be any JSON value, and a list of parts is only one of them."""
    if not isinstance(content, list | dict):
        return as_text(content, name)
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in as_list(content)]
    if isinstance(content, list) and kinds and all(re.fullmatch(r"text|(image|video)(_url)?", kind) for kind in kinds):
        return joined(read_parts(content, name), "text", name)
    return as_text(json.dumps(content, ensure_ascii=False), name)


def system_text(value: Any, column: str) -> str:
    """Return a system prompt that is text, or blocks of text, of which each is a paragraph."""
    parsed = parsed_if_json(value)
    blocks = as_list(plain_keys(parsed).get("parts", parsed))
    is_of_blocks = bool(blocks) and all(_is_a_system_block(block) for block in blocks)
    if isinstance(value, str) and (not is_of_blocks or blocks == [parsed]):  # a prompt may itself be JSON
        return as_text(value, column)
    texts = (joined(read_parts(block, column), "text", column) for block in blocks)
    return "\n\n".join(filter(None, texts))


def _is_a_system_block(block: Any) -> bool:
    return isinstance(block, dict) and _kind(plain_keys(block)) in {"text", "cache_point", "guard_content"}


def _kind(fields: dict[str, Any]) -> str | None:
    """Return a part's kind, or None for an object that is no part."""
    if fields.get("type"):
        return plain_name(str(fields["type"]))
    keys = [key for key in fields if key not in _ANNOTATIONS]
    return None if len(keys) > 1 else next(iter(keys), "text")


def _part(kind: str, fields: dict[str, Any], name: str) -> Part:
    if kind in _TEXTS:
        text = first_of(fields, "text", "refusal", "content", "value")
        return Part("thought" if fields.get("thought") is True else "text", text, fields)
    if kind in {"thinking", "reasoning"}:
        return Part("thought", first_of(fields, kind, "text"), fields)
    if kind in _CALLS:
        return Part("call", _call(kind, fields, name), fields)
    if kind in _RESULTS:
        return Part("result", _result(kind, fields, name), fields)
    inner = plain_keys(fields.get(kind))
    if kind == "reasoning_content" and (inner.keys() & {"reasoning_text", "redacted_content"}):
        return Part("thought", plain_keys(inner.get("reasoning_text")).get("text"), fields)
    if kind == "guard_content" and "text" in inner:
        return Part("text", plain_keys(inner["text"]).get("text", inner["text"]), fields)
    if kind == "citations_content" and "content" in inner:
        return Part("text", joined(read_parts(inner["content"], name), "text", name), fields)
    if _MEDIA.search(kind):
        raise Unwanted(f"{name} has a part of type {kind[:40]}, and moro trains on text.")
    raise Unusable(f"{name} has a part of type {kind[:40]}, which moro does not read.")


def _call(kind: str, fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a call whose name and arguments are in the part itself, or nested in it."""
    for wrapper in (kind, "tool_call", "value", "function"):
        fields = fields | plain_keys(parsed_if_json(fields.get(wrapper)))
    arguments = embedded(first_of(fields, "input", "arguments", "args", "parameters"), f"a call's arguments in {name}")
    return {"id": first_of(fields, *_IDS), "name": first_of(fields, *_NAMES), "arguments": arguments}


def _result(kind: str, fields: dict[str, Any], name: str) -> dict[str, Any]:
    fields = fields | plain_keys(fields.get(kind))
    if "content" in plain_keys(fields.get("value")):  # Axolotl nests the result there
        fields = fields | plain_keys(fields["value"])
    if fields.get("parts"):
        raise Unwanted(f"a tool's result in {name} has an image or a file, and moro trains on text.")
    key = next((key for key in _OUTPUTS if key in fields), None)
    if key is None and (others := fields.keys() - _ABOUT_A_RESULT):
        raise Unusable(f"a tool's result in {name} has no content, only {', '.join(sorted(others))[:80]}.")
    if key is None:
        output = "" if isinstance(fields.get(kind), dict) else result_text(fields.get(kind), name)
    else:
        output = _output(key, fields[key], name)
    call_id = first_of(fields, *_IDS)
    # An id is enough to find the call, and it is all that most dialects give.
    return {"tool_call_id": call_id, "name": None if call_id else first_of(fields, *_NAMES), "content": output}


def _output(key: str, output: Any, name: str) -> str:
    """Return what a tool gave as text, without the wrapping that its dialect requires."""
    if key == "response" and isinstance(output, dict) and output.keys() == {"output"}:  # Gemini
        return result_text(output["output"], name)
    if key != "content" or not isinstance(output, list):
        return result_text(output, name)
    blocks = [plain_keys(block) for block in output]
    kinds = [_kind(block) if block else None for block in blocks]
    if not set(kinds) <= {"text", "json", "image", "image_url", "video", "document"}:
        return result_text(output, name)
    if "json" not in kinds:
        return joined(read_parts(output, name), "text", name)
    lines = (
        json.dumps(block["json"], ensure_ascii=False)
        if "json" in block
        else joined(read_parts(block, name), "text", name)
        for block in blocks
    )
    return "\n".join(lines)
