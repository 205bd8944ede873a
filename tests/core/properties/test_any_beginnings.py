"""However rows begin, the prefixes that are found are theirs, and are planned so that each can be freed."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.healing.prefixes import shared_prefixes

ROWS = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9).map(np.array), max_size=12)


@given(ROWS, st.integers(1, 6))
def test_each_prefix_is_common_to_its_rows_leaves_them_a_token_and_saves_enough(rows, least_saving):
    found = shared_prefixes(dict(enumerate(rows)), least_saving)
    assert sorted(found) == list(range(len(rows)))
    for row, prefixes in found.items():
        for shorter, prefix in zip([0, *(each.length for each in prefixes)], prefixes, strict=False):
            assert len(rows[row]) > prefix.length > shorter
            assert (rows[row][: prefix.length + 1] == rows[prefix.row][: prefix.length + 1]).all()
            assert (sum(prefix in each for each in found.values()) - 1) * (prefix.length - shorter) >= least_saving


@given(ROWS, st.integers(1, 4), st.integers(1, 20))
def test_the_micro_batches_of_a_prefix_follow_each_other(rows, most_rows, most_tokens):
    planner = MicroBatchPlanner(8, cost_of_a_pass=1, contents=rows)
    groups = planner.group([len(row) for row in rows], most_rows, most_tokens)
    assert sorted(row for group in groups for row in group.rows) == list(range(len(rows)))
    assert all(group.tokens <= most_tokens or len(group.rows) == 1 for group in groups)
    for prefix in {prefix for group in groups for prefix in group.prefixes}:
        positions = [position for position, group in enumerate(groups) if prefix in group.prefixes]
        assert positions == list(range(positions[0], positions[-1] + 1))


def test_rows_after_a_prefix_that_fills_the_memory_are_still_run_together():
    rows = [np.array([0] * 8000 + [row + 1] * 100) for row in range(16)]
    planner = MicroBatchPlanner(9000, 8192, cost_of_a_pass=2048, contents=rows)
    assert [len(group.rows) for group in planner.group([8100] * 16, 16, most_tokens=5000)] == [16]
