"""Dialects: a conversation gives the same turns and tools, whichever provider's format it was written in."""

import csv
import io
import json

import pyarrow.parquet
import pytest

from moro_core.config.settings import DatasetSettings
from moro_core.data.containers import DataFile
from moro_core.data.reading import UnknownColumns, read_examples
from moro_core.data.rows import Remarks
from moro_core.data.turns import Call, Turn
from tests.support.reading import chat, jsonl

SCHEMA = {
    "type": "object",
    "properties": {
        "type": {"type": "string", "enum": ["OBJECT"]},
        "boats": {"type": "array", "items": {"type": "integer"}},
    },
}
UPPER_SCHEMA = {
    "type": "OBJECT",
    "properties": {
        "type": {"type": "STRING", "enum": ["OBJECT"]},
        "boats": {"type": "ARRAY", "items": {"type": "INTEGER"}},
    },
}
ABOUT = {"name": "tide", "description": "Gives the tide."}
TOOLS = ({"type": "function", "function": ABOUT | {"parameters": SCHEMA}},)
CORK, OBAN = {"port": "Cork"}, {"port": "Oban", "day": 2}
TURNS = (
    Turn("system", "You pilot boats."),
    Turn("user", "Tides?"),
    Turn("assistant", "Looking.", True, "Two ports.", (Call("tide", CORK, "a"), Call("tide", OBAN, "b"))),
    Turn("tool", "low", answers=Call("", {}, "a")),
    Turn("tool", '{"metres": 3}', answers=Call("", {}, "b")),
    Turn("user", "Be quick."),
    Turn("assistant", "Sail from Oban.", True),
)


def text(words, **more):
    return {"type": "text", "text": words, **more}


def in_parts(call, result):
    return chat(
        ("system", [text("You pilot boats.")]),
        ("user", [text("Tides?")]),
        (
            "assistant",
            [{"type": "reasoning", "text": "Two ports."}, text("Looking."), call("a", CORK), call("b", OBAN)],
        ),
        ("tool", [result("a", "low"), result("b", '{"metres": 3}')]),
        ("user", [text("Be quick.")]),
        ("assistant", [text("Sail from Oban.")]),
        tools=list(TOOLS),
    )


def gemini(system, call, response, declarations):
    results = [
        {response: {"id": "a", "name": "tide", "response": {"output": "low"}}},
        {response: {"id": "b", "name": "tide", "response": {"metres": 3}}},
    ]
    calls = [{call: {"id": id_, "name": "tide", "args": port}, "thoughtSignature": "x"} for id_, port in PORTS]
    return {
        system: {"parts": [{"text": "You pilot boats."}]},
        "contents": [
            {"parts": [{"text": "Tides?"}]},
            {"role": "model", "parts": [{"text": "Two ports.", "thought": True}, {"text": "Looking."}, *calls]},
            {"parts": results},
            {"role": "user", "parts": [{"text": "Be quick."}]},
            {"role": "model", "parts": [{"text": "Sail from Oban."}]},
        ],
        "tools": [{declarations: [ABOUT | {"parameters": UPPER_SCHEMA}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
    }


PORTS, CACHED = [("a", CORK), ("b", OBAN)], {"cache_control": {"type": "ephemeral"}}
DIALECTS = {
    "openai": chat(
        ("system", "You pilot boats."),
        ("user", "Tides?"),
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Two ports.",
            "tool_calls": [{"id": id_, "function": {"name": "tide", "arguments": json.dumps(p)}} for id_, p in PORTS],
        },
        {"role": "tool", "tool_call_id": "a", "content": "low"},
        {"role": "tool", "tool_call_id": "b", "content": '{"metres": 3}'},
        ("user", "Be quick."),
        ("assistant", "Sail from Oban."),
        tools=list(TOOLS),
    ),
    "anthropic": chat(
        ("user", [text("Tides?", **CACHED)]),
        (
            "assistant",
            [
                {"type": "thinking", "thinking": "Two ports.", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                text("Looking."),
                *({"type": "tool_use", "id": id_, "name": "tide", "input": port} for id_, port in PORTS),
            ],
        ),
        (
            "user",
            [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("low")], "is_error": False},
                {"type": "tool_result", "tool_use_id": "b", "content": [text('{"metres": 3}')]},
                text("Be quick."),
            ],
        ),
        ("assistant", [text("Sail from Oban.")]),
        system=[text("You pilot boats.", **CACHED)],
        tools=[{"input_schema": SCHEMA} | ABOUT | CACHED],
    ),
    "bedrock": chat(
        ("user", [{"text": "Tides?"}, {"cachePoint": {"type": "default"}}]),
        (
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "Two ports.", "signature": "x"}}},
                {"reasoningContent": {"redactedContent": "x"}},
                {"text": "Looking."},
                *({"toolUse": {"toolUseId": id_, "name": "tide", "input": port}} for id_, port in PORTS),
            ],
        ),
        (
            "user",
            [
                {"text": "Be quick."},
                {"toolResult": {"toolUseId": "a", "content": [{"text": "low"}], "status": "success"}},
                {"toolResult": {"toolUseId": "b", "content": [{"json": {"metres": 3}}]}},
            ],
        ),
        ("assistant", [{"text": "Sail from Oban.", "toolUse": None}]),
        system=[{"text": "You pilot boats."}, {"cachePoint": {"type": "default"}}],
        toolConfig={"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}, {"cachePoint": {"type": "a"}}]},
    ),
    "gemini": gemini("systemInstruction", "functionCall", "functionResponse", "functionDeclarations"),
    "gemini-snake-case": gemini("system_instruction", "function_call", "function_response", "function_declarations"),
    "flat-parts": in_parts(
        lambda id_, port: {"type": "tool_call", "id": id_, "name": "tide", "arguments": port},
        lambda id_, output: {"type": "tool_result", "tool_call_id": id_, "content": output},
    ),
    "nested-parts": in_parts(
        lambda id_, port: {"type": "tool_call", "tool_call": {"id": id_, "function": {"name": "tide", "args": port}}},
        lambda id_, output: {"type": "tool_result", "tool_result": {"call_id": id_, "output": output}},
    ),
    "function-parts": in_parts(
        lambda id_, port: {"type": "tool_call", "id": id_, "function": {"name": "tide", "arguments": json.dumps(port)}},
        lambda id_, output: {"type": "tool-result", "toolCallId": id_, "toolName": "tide", "result": output},
    ),
}


def as_parquet(row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), content := io.BytesIO())
    return content.getvalue()


def as_csv(row):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    csv.writer(content := io.StringIO()).writerows([row, cells])
    return content.getvalue().encode()


WRITERS = {"a.jsonl": lambda row: jsonl(row).encode(), "a.parquet": as_parquet, "a.csv": as_csv}


def example_of(folder, row, name="a.jsonl", **options):
    """Return what a row is read as, and the remarks on it."""
    (folder / name).write_bytes(WRITERS[name](row))
    dataset, remarks = DatasetSettings(source=name, **options), Remarks()
    [example] = read_examples(DataFile(folder / name, dataset, remarks).records(), dataset, remarks)
    return example, "\n".join(remarks)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_turns_and_tools_in_every_container(tmp_path, dialect, name):
    example, _ = example_of(tmp_path, DIALECTS[dialect], name)
    assert example.turns == TURNS
    assert json.dumps(example.tools) == json.dumps(TOOLS)  # a template prints the keys in their order


def test_a_field_of_arrows_json_type_is_parsed(tmp_path):
    contents = pyarrow.array([json.dumps("Tides?"), json.dumps([text("Low.")])], pyarrow.json_())
    messages = pyarrow.StructArray.from_arrays([["user", "assistant"], contents], ["role", "content"])
    column = pyarrow.ListArray.from_arrays([0, 2], messages)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), path := tmp_path / "a.parquet")
    [record] = DataFile(path, DatasetSettings(source="a"), Remarks()).records()
    assert record.fields == chat(("user", "Tides?"), ("assistant", [text("Low.")]))


ASK, ANSWER = ("user", "Tides?"), ("assistant", "Low.")
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": CORK}


def test_a_gemini_result_without_an_id_is_tied_to_its_call_by_name(tmp_path):
    call, result = {"functionCall": {"name": "tide"}}, {"functionResponse": {"name": "tide", "response": {"m": 3}}}
    example, _ = example_of(tmp_path, {"contents": [{"parts": ["Tides?"]}, {"parts": [call]}, {"parts": [result]}]})
    assert example.turns[1:] == (
        Turn("assistant", "", True, calls=(Call("tide", {}),)),
        Turn("tool", '{"m": 3}', answers=Call("tide", {})),
    )


def test_a_result_inside_an_answer_divides_it_and_is_not_trained(tmp_path):
    parts = [USE, {"type": "tool_result", "tool_use_id": "a", "content": "low"}, text("Low.")]
    example, _ = example_of(tmp_path, chat(ASK, ("assistant", parts)))
    assert [(turn.role, turn.content, turn.learned) for turn in example.turns[1:]] == [
        ("assistant", "", True),
        ("tool", "low", False),
        ("assistant", "Low.", True),
    ]


def test_a_call_that_is_both_a_part_and_in_tool_calls_counts_once(tmp_path):
    answer = {"role": "assistant", "content": [USE], "tool_calls": [{"id": "a", "name": "tide", "args": CORK}]}
    assert example_of(tmp_path, chat(ASK, answer))[0].turns[1].calls == (Call("tide", CORK, "a"),)


@pytest.mark.parametrize(
    ("system", "meaning"),
    [([{"text": "One."}, {"text": "Two."}], "One.\n\nTwo."), ('{"text": "a"}', '{"text": "a"}'), ("[a]", "[a]")],
)
def test_system_blocks_are_paragraphs_and_other_json_is_text(tmp_path, system, meaning):
    assert example_of(tmp_path, chat(ASK, ANSWER, system=system))[0].turns[0] == Turn("system", meaning)


def test_a_column_of_text_called_contents_is_no_chat(tmp_path):
    with pytest.raises(UnknownColumns) as refusal:
        example_of(tmp_path, {"id": 1, "contents": "The tide is low."})
    assert refusal.value.guess == {"text": "contents"}


@pytest.mark.parametrize(
    ("part", "says", "broken"),
    [
        ({"inlineData": {"mimeType": "image/png", "data": ""}}, "trains on text", False),
        ({"file_data": {"file_uri": "a.mp4"}, "video_metadata": {"fps": 1}}, "trains on text", False),
        ({"toolResult": {"toolUseId": "a", "content": [{"image": {"format": "png"}}]}}, "trains on text", False),
        ({"type": "tool_result", "content": [{"type": "document", "source": {}}]}, "trains on text", False),
        ({"type": "tool_result", "metres": 3}, "no content, only metres", True),
        ({"executableCode": {"code": "1"}}, "does not read", True),
        (USE, "is not the assistant's", True),
    ],
)
def test_a_part_that_cannot_be_trained_costs_its_row(tmp_path, part, says, broken):
    skip, _ = example_of(tmp_path, chat(("user", [text("Tides?"), part]), ANSWER))
    assert says in skip.reason and skip.broken == broken


def marked(mark):
    return chat(ASK, {"role": "assistant", "content": "High."} | mark, ASK, ANSWER)


@pytest.mark.parametrize(
    ("mark", "is_learned"),
    [
        ({"loss_weight": 0}, False),
        ({"loss_weight": 1.0}, True),
        ({"loss": True, "loss_scale": 0}, False),
        ({"masked": True}, False),
        ({"masked": False}, True),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]}, False),
        ({"content": [text("High.", train=False)]}, False),
    ],
)
def test_each_trainers_mark_says_whether_a_turn_is_trained(tmp_path, mark, is_learned):
    assert example_of(tmp_path, marked(mark))[0].turns[1] == Turn("assistant", "High.", is_learned)


@pytest.mark.parametrize(
    ("mark", "says"),
    [
        ({"loss_weight": 0.5}, "the loss_weight of message 2 is 0.5"),
        ({"train_detail": [{"train": False}, {"train": True}]}, "only in part"),
        ({"content": [text("Hi", weight=0), text("gh.")]}, "only in part"),
    ],
)
def test_a_mark_that_is_not_all_or_nothing_is_refused(tmp_path, mark, says):
    assert says in example_of(tmp_path, marked(mark))[0].reason


BEFORE = chat(("user", "Hello."), ("assistant", "Ahoy."), ASK)["messages"]
GOOD, BAD = chat(ANSWER)["messages"], chat(("assistant", "yes"))["messages"]
IN_PARTS = [{"role": each["role"], "parts": [{"text": each["content"]}]} for each in BEFORE + GOOD + BAD]
CANDIDATES = [
    {"content": [{"text": "yes"}], "preferenceLabel": "non-preferred"},
    {"content": [{"text": "Low."}], "preferenceLabel": "preferred"},
]
PREFERENCES = {
    "openai": {"input": {"messages": BEFORE}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "explicit": {"prompt": BEFORE, "chosen": GOOD, "rejected": BAD},
    "implicit": {"chosen": BEFORE + GOOD, "rejected": BEFORE + BAD},
    "empty-prompt": {"prompt": "", "chosen": BEFORE + GOOD, "rejected": BEFORE + BAD},
    "prompt-repeated": {"messages": BEFORE, "chosen": BEFORE + GOOD, "rejected": BEFORE + BAD},
    "sharegpt": {"conversations": BEFORE, "chosen": {"from": "gpt", "value": "Low."}, "rejected": BAD[0]},
    "named-answers": {"messages": BEFORE, "chosen_response": "Low.", "rejected_response": "yes"},
    "bedrock": {"messages": [*BEFORE, {"role": "assistant", "candidates": CANDIDATES}]},
    "gemini": {
        "contents": IN_PARTS[:3],
        "completions": [{"score": 0, "completion": IN_PARTS[4]}, {"score": 1, "completion": IN_PARTS[3]}],
    },
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("form", PREFERENCES)
def test_a_preference_row_trains_only_its_chosen_answer_and_says_so(tmp_path, form, name):
    example, remarks = example_of(tmp_path, PREFERENCES[form], name)
    context = (Turn("user", "Hello."), Turn("assistant", "Ahoy."), Turn("user", "Tides?"))
    assert example.turns == (*context, Turn("assistant", "Low.", True))
    assert "rejected answer" in remarks and "not trained, only the chosen" in remarks and "not read" not in remarks


@pytest.mark.parametrize(
    ("row", "has_one"),
    [
        ({"instruction": "Tides?", "input": "", "chosen": "Low.", "rejected": "yes"}, True),
        (chat(ASK, ANSWER, rejected_response="yes"), True),
        (chat(ASK, ANSWER, rejected_messages=BAD), True),
        (chat(ASK, ANSWER, rejected=False), False),
        ({"prompt": "Tides?", "chosen": "Low.", "rejected": ""}, False),
    ],
)
def test_only_a_rejected_answer_gets_the_remark(tmp_path, row, has_one):
    example, remarks = example_of(tmp_path, row)
    assert example.turns == (Turn("user", "Tides?"), Turn("assistant", "Low.", True))
    assert ("rejected answer" in remarks) == has_one


@pytest.mark.parametrize("name", WRITERS)
def test_an_openai_preference_row_keeps_its_tools(tmp_path, name):
    row = PREFERENCES["openai"] | {"input": {"messages": BEFORE, "tools": list(TOOLS), "parallel_tool_calls": True}}
    assert example_of(tmp_path, row, name)[0].tools == TOOLS
