"""Several workers in words, for `moro status` and the monitor alike."""

from moro_core.run.events import Link, Worker
from moro_core.run.state import LEVEL_NAMES, RunState
from moro_core.text import counted, size

COLUMNS = ("Rank", "Host", "Pid", "Device", "State", "Heard", "Memory", "Level", "Speed", "Link")


def headcount(state: RunState) -> str:
    workers, is_sharded = state.workers, state.ready is not None and state.ready.shards > 1
    spares = sum(each.rank is None for each in workers)
    loading = sum(each.rank is None and each.state == "loading" for each in workers)
    ready = counted(spares - loading, "spare") if spares > loading else "no spare"
    text = f"{len(workers) - spares:,} with a {'shard' if is_sharded else 'rank'}, {ready}"
    return f"{text}, {loading:,} loading" if loading else text


def cells(worker: Worker, now: float, *, is_paused: bool) -> dict[str, str]:
    if is_paused and worker.state == "training":  # no worker knows of a pause but the leader
        return cells(worker, now, is_paused=False) | {"State": "paused", "Speed": ""}
    degrees = "" if worker.temperature_c is None else f" {worker.temperature_c}°C"
    rank = "-" if worker.rank is None else str(worker.rank)
    texts = (
        f"{rank} leads" if worker.leads else rank,
        worker.host,
        str(worker.pid),
        worker.device + degrees,
        worker.state,
        f"{max(0.0, now - worker.heard):.0f}s ago",
        f"{size(worker.memory_mb)} of {size(worker.usable_mb)}" if worker.memory_mb else "",
        f"{worker.level} {LEVEL_NAMES[worker.level]}" if worker.level in LEVEL_NAMES else "",
        f"{worker.tokens_per_second:,.0f} tok/s" if worker.tokens_per_second else "",
        _link(worker.link) if worker.link else "",
    )
    return dict(zip(COLUMNS, texts, strict=True))


def _link(link: Link) -> str:
    counts = ((link.drops, "dropped"), (link.retransmits, "resent"))
    troubles = [f"{count:,} {what}" for count, what in counts if count]
    return ", ".join([f"{link.interface} {'up' if link.up else 'DOWN'}", *troubles])
