"""`moro doctor`"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from moro_core.charsets import encoding_of
from moro_core.cli.shell import AsJson, print_json
from moro_core.errors import BadInput, ExitCode
from moro_core.healing.health import disk_finding, gpu_findings, is_too_hot, ram_finding
from moro_core.run import events
from moro_core.run.readings import describe_gpu, describe_host
from moro_core.text import counted, printable

if TYPE_CHECKING:
    from moro_core.demo.trials import Trial

_ROOM_FOR_A_SMALL_RUN_MB = 2048
_GRAVEST_FIRST = ("hardware", "restart", "info")


def doctor(
    kernel_log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Saved output of dmesg or journalctl -k.", show_default=False)
    ] = None,
    as_json: AsJson = False,
    gpu: Annotated[bool, typer.Option("--gpu", help="Also train on the GPUs, for about two minutes.")] = False,
) -> None:
    """Check the GPUs, the kernel log, the RAM and the disk."""
    from moro_core.device.sensors import all_gpus, nvml, read_health  # NVML's bindings are slow to import

    with nvml() as works:
        health = read_health(all_gpus() if works else [], [Path()])
    logged = _read_kernel_log(kernel_log)
    unchecked = [] if works else ["NVML cannot be loaded, so no GPU was checked."]
    if logged is None:
        unchecked.append(
            "The kernel log cannot be read. Try: sudo dmesg > kernel.log; moro doctor --kernel-log kernel.log"
        )
    findings = _counted([*_findings_in(health), *(logged or ())])
    if as_json:
        readings = {key: value for key, value in msgspec.to_builtins(health).items() if key != "type"}
        trials = [trial._asdict() for trial in _trials()] if gpu else []
        print_json(readings | {"findings": findings, "unchecked": unchecked, "trials": trials})
        is_fit = all(trial["status"] != "fail" for trial in trials)
    else:
        _print_readings(health, findings, unchecked, is_all=not gpu)
        is_fit = not gpu or _print_trials()
    if not is_fit:
        raise typer.Exit(ExitCode.CRASH)


def _print_readings(
    health: events.Health, findings: list[dict[str, Any]], unchecked: list[str], *, is_all: bool
) -> None:
    lines = [*(f"{label:<10} {text}" for gpu in health.gpus for label, text in describe_gpu(gpu))]
    lines += [*(f"{label:<10} {text}" for label, text in describe_host(health)), "", *unchecked]
    for finding in findings:
        times = f" ({finding['count']:,} times)" if finding["count"] > 1 else ""
        lines.append(f"[{finding['severity'].upper()}] {finding['message']}{times}")
    print(printable("\n".join([*lines, "Nothing wrong was found."] if is_all and not findings else lines)), flush=True)


def _print_trials() -> bool:
    """Print each trial as it ends, and return whether none has failed."""
    counts = Counter[str]()
    for name, status, detail in _trials():
        print(printable(f"[{status.upper()}] {name}: {detail}"), flush=True)
        counts[status] += 1
    if counts["fail"]:
        print(f"{counted(counts['fail'], 'trial')} failed.")
    else:
        print("moro can train here, but more slowly than it might." if counts["warn"] else "Every trial passed.")
    return not counts["fail"]


def _trials() -> Iterator["Trial"]:
    from moro_core.demo.trials import try_the_gpus

    return try_the_gpus()


def _findings_in(health: events.Health) -> list[events.Finding]:
    findings = [disk_finding(health.disk_free_mb, _ROOM_FOR_A_SMALL_RUN_MB), ram_finding(health.ram_available_mb)]
    for gpu in health.gpus:
        findings += gpu_findings(gpu, before=None)
        if is_too_hot(gpu, None, was_too_hot=False):
            message = f"GPU {gpu.index} ({gpu.name}) is too hot to train. Check its cooling."
            findings.append(events.Finding(severity="info", kind="heat", message=message, pci=gpu.pci))
    return [finding for finding in findings if finding]


def _encoding(path: Path) -> str:
    if not path.is_file():  # a pipe can be read only once
        return "utf-8"
    with path.open("rb") as content:
        return encoding_of(content)


def _read_kernel_log(path: Path | None) -> list[events.Finding] | None:
    from moro_core.device.xid import KernelLog, KernelLogParser

    try:
        if path is None:
            with closing(KernelLog(from_now=False)) as live:
                return live.new_findings()
        with path.open(encoding=_encoding(path), errors="replace") as lines:
            first = lines.readline(1 << 16)
            if not first or first.startswith(("dmesg:", "\x1f")) or "\0" in first:
                raise BadInput(
                    f"{path}: this holds no kernel log in plain text. Unpack it, or save `sudo dmesg` again."
                )
            return list(KernelLogParser().findings(chain([first], lines)))
    except OSError as error:
        if path is None:
            return None
        raise BadInput(f"{path}: cannot read the kernel log: {error.strerror}.") from None


def _counted(findings: list[events.Finding]) -> list[dict[str, Any]]:
    """Count repeated findings, since one fault can print thousands of lines."""
    counts = Counter((each.severity, each.kind, each.message, each.xid, each.pci) for each in findings)
    rows = [
        dict(zip(("severity", "kind", "message", "xid", "pci"), key, strict=True), count=n) for key, n in counts.items()
    ]
    rows.sort(key=lambda row: _GRAVEST_FIRST.index(str(row["severity"])))
    return [{key: value for key, value in row.items() if value is not None} for row in rows]
