"""`moro compare`"""

from collections.abc import Iterator, Sequence
from typing import Annotated

from moro_core.cli.shell import AsJson, print_json, run_argument
from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory
from moro_core.run.ranking import Ranking, best_first, distinct_texts, rank
from moro_core.run.reader import RunReader
from moro_core.text import printable


def compare(runs: Annotated[list[str], run_argument("Name two or more.")], as_json: AsJson = False) -> None:
    """Rank runs by their held-out loss. It also shows the settings in which they differ."""
    directories = {run.path.resolve(): run for run in map(RunDirectory.find, runs)}
    if len(directories) < 2:
        raise BadInput("Name at least two different runs: moro compare RUN RUN")
    ranking = rank(best_first([(run, RunReader(run).catch_up()) for run in directories.values()]))
    if as_json:
        print_json(ranking)
    else:
        print(printable("\n".join(_report(ranking))))


def _report(ranking: Ranking) -> Iterator[str]:
    results = [["Run", "State", "Step", "Verdict", "Start", "Best", "At step", "Last"]]
    for run in ranking.runs:
        start, best, last = (_loss(run.validation[name]) for name in ("start", "best", "last"))
        at, steps = run.validation["best_step"], f"{run.step:,}/{run.total_steps:,}"
        results.append(
            [run.name, run.state, steps, run.verdict or "-", start, best, "-" if at is None else f"{at:,}", last]
        )
    yield from _table(results)
    yield ""
    if ranking.differences:
        settings = ([key, *distinct_texts(list(values.values()))] for key, values in ranking.differences.items())
        yield from _table([["Setting", *(run.name for run in ranking.runs)], *settings])
    else:
        yield "Their settings are the same."
    if notes := [*filter(None, [ranking.conclusion]), *(f"[WARN] {each}" for each in ranking.warnings)]:
        yield from ("", *notes)


def _loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
