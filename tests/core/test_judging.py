"""Judging one answer, and telling a difference from noise."""

import numpy as np
import pytest

from moro_core.data.turns import Call, Turn
from moro_core.evaluation.judging import AnswerChecks, is_json, makes_the_same_calls, repeats_itself
from moro_core.evaluation.statistics import compare

HERMES = '<tool_call>\n{"name": "pick", "arguments": {"fruit": "a fig", "count": 2}}\n</tool_call>'
XML = "<tool_call>\n<function=pick>\n<parameter=fruit>\nfig\n</parameter>\n</function>\n</tool_call>"
BARE = '{"name": "pick", "parameters": {"fruit": "fig"}}'


@pytest.mark.parametrize(
    ("reference", "answer", "is_right"),
    [
        (HERMES, '<tool_call>{"arguments":{"count":2.0,"fruit":"a fig"},"name":"pick"}</tool_call>', True),
        (f"One moment.\n{HERMES}", f"Surely.\n{HERMES}", True),
        (HERMES, HERMES.replace("a fig", "afig"), False),
        (HERMES, HERMES.replace("pick", "peel"), False),
        (HERMES, HERMES.replace("pick", "peel") + HERMES, False),
        (HERMES, HERMES + HERMES, False),
        (HERMES, HERMES[:-16], False),
        (XML, XML.replace("\n", ""), True),
        (XML, XML.replace("fig", "lime"), False),
        (BARE, BARE, True),
        (BARE, f"{BARE}; {BARE}", False),
    ],
)
def test_a_tool_call_is_right_if_only_its_spelling_differs(reference, answer, is_right):
    turn = Turn("assistant", "One moment." if reference.startswith("One") else "", calls=(Call("pick", {}),))
    assert makes_the_same_calls(answer, reference, turn) == is_right


def test_json_is_an_object_or_an_array_and_nothing_else():
    assert is_json('{"a": [1]}', may_be_fenced=False) and is_json("```json\n[1]\n```", may_be_fenced=True)
    for text in ("42", '{"a": NaN}', 'Here: {"a": 1}', "```json\n[1]\n```", "[" * 100_000):
        assert not is_json(text, may_be_fenced=False)


def test_a_loop_is_told_from_a_phrase_that_comes_twice():
    assert repeats_itself([*range(10), *[20, 21, 22] * 12])
    assert not repeats_itself([*range(10), *range(5), *range(30, 40)]) and not repeats_itself([])


def test_a_cell_holds_one_check_or_a_list_and_is_never_run():
    checks = AnswerChecks.in_cells({"must_contain": '["fig", "lime"]', "must_not_contain": 42, "must_match": "[\"']"})
    assert not list(checks.failed_by("'fig' and lime"))
    assert len(list(checks.failed_by("42 figs"))) == 3
    assert AnswerChecks.in_cells({"must_contain": "[exit('a')]"}).must_contain == ["[exit('a')]"]
    assert list(AnswerChecks.in_cells({"must_contain": "\n", "must_not_contain": " fig "}).failed_by("a figs")) == [
        "lacks “\n”"
    ]
    assert not AnswerChecks.in_cells({"must_contain": " ", "must_match": None, "must_not_contain": "[]"})


def test_a_pattern_that_would_take_for_ever_fails_its_check(monkeypatch):
    monkeypatch.setattr("moro_core.evaluation.judging._SECONDS_FOR_A_PATTERN", 0.05)
    [failure] = AnswerChecks.in_cells({"must_match": "(a+)+$"}).failed_by("a" * 60 + "b")
    assert "takes too long" in failure


def test_pairing_finds_a_small_gain_among_rows_that_differ_widely_and_none_in_noise():
    chance, findings = np.random.default_rng(1), []
    for gain in [0.05] + [0] * 20:
        base = chance.uniform(1, 5, 50)
        tuned = base - gain + chance.normal(0, 0.05, 50)
        findings.append(compare("loss", *([(loss, 1) for loss in each] for each in (base, tuned))).difference.finding)
    assert findings[0] == "better" and findings.count("within noise") >= 18


def test_few_rows_and_losses_that_are_not_finite_get_no_interval():
    assert compare("exact_match", [(0, 1)] * 7, [(1, 1)] * 7).difference.finding == "too few rows"
    _, tuned, difference = compare("loss", [(1, 1)] * 9, [(np.nan, 1)] * 9)
    assert (tuned, difference.low, difference.finding) == (None, None, "worse")
