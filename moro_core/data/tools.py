"""The definitions of a row's tools, in any provider's dialect, to the form that chat templates take."""

import re
from collections.abc import Iterator
from typing import Any

from moro_core.data.columns import plain_keys, plain_name
from moro_core.data.json_values import as_list, built_in, embedded, first_of
from moro_core.data.rows import Unusable


def read_tools(tools: Any, column: str) -> tuple[dict[str, Any], ...]:
    """Return a row's tools, each as {"type": "function", "function": {"name", "description", "parameters"}}."""
    tools = embedded(tools, column) if str(tools or "").strip() else []
    if isinstance(tools, dict) and "name" not in tools and ("tools" in tools or plain_name(column) == "tool_config"):
        tools = tools.get("tools")  # Bedrock's toolConfig lists them, and Gemini's only holds settings
    functions = [each for tool in as_list(tools) for each in _functions(embedded(tool, column), column)]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        raise Unusable(f"{column} should be a list of functions, each with a name.")
    return tuple({"type": "function", "function": built_in(each, column)} for each in functions)


def _functions(tool: Any, column: str) -> Iterator[Any]:
    """Yield the functions that one entry of the list defines."""
    fields = plain_keys(tool)
    if isinstance(fields.get("function"), dict):  # OpenAI
        yield fields["function"]
    elif "function_declarations" in fields:  # Gemini
        for declared in map(plain_keys, as_list(fields["function_declarations"])):
            schema = embedded(first_of(declared, "parameters", "parameters_json_schema"), column)
            yield _function(declared, _as_json_schema(schema))
    elif "tool_spec" in fields:  # Bedrock
        spec = plain_keys(fields["tool_spec"])
        schema = embedded(spec.get("input_schema"), column)
        yield _function(spec, embedded(plain_keys(schema).get("json", schema), column))
    elif "input_schema" in fields:  # Anthropic
        yield _function(fields, embedded(fields["input_schema"], column))
    elif fields.keys() != {"cache_point"}:
        yield tool


def _function(fields: dict[str, Any], schema: Any) -> dict[str, Any]:
    function = {"name": fields.get("name"), "description": fields.get("description"), "parameters": schema}
    return {key: value for key, value in function.items() if value is not None}


def _as_json_schema(schema: Any) -> Any:
    """Spell Gemini's schema as JSON Schema does: `STRING` is `string`, and `any_of` is `anyOf`."""
    if isinstance(schema, list):
        return [_as_json_schema(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {}
    for written, value in schema.items():
        key = re.sub(r"(?<=[a-z])_([a-z])", lambda found: found[1].upper(), written)
        if key == "type" and isinstance(value, str):
            value = value.lower()
        elif key in {"properties", "defs", "$defs"} and isinstance(value, dict):
            value = {name: _as_json_schema(each) for name, each in value.items() if each is not None}
        elif key in {"items", "anyOf", "additionalProperties"}:
            value = _as_json_schema(value)
        if value is not None or key in {"default", "const"}:
            converted[key] = value
    return converted
