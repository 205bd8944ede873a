"""The five levels: which is in use now, how often each was used, and what that has cost."""

import math
from itertools import islice

from textual.content import Content

from moro_core.config.settings import AUTOMATIC_BATCH_SIZE
from moro_core.run import events
from moro_core.run.rungs import EXACT_RUNGS, mode_of
from moro_core.run.state import LEVEL_NAMES
from moro_core.run.story import Incident
from moro_core.text import counted, duration, size
from moro_tui.panes.pane import FAINT, Pane

_NARROW = 26


class LadderPane(Pane):
    def heading(self) -> list[str]:
        return ["Ladder", "" if self.state.settings.get("healing.enabled", True) else "healing is off"]

    def body(self, width: int, height: int) -> list[Content]:
        details, active = self._details(), self._active()
        rows = []
        for level, name in LEVEL_NAMES.items():
            uses = self.state.remedies[level]
            mark, style = ("●", "bold $warning") if level in active else ("✓", "$success") if uses else ("○", FAINT)
            count, detail = f"×{uses}" if uses else "", details[level]
            row = Content.assemble((f"{mark} {level} {name:<10}", style), f"{count:<3} ")
            if len(row) + len(detail) <= width:
                row += Content.styled(detail, FAINT)
            elif detail in EXACT_RUNGS:  # it says more than the level's name
                row = Content.assemble((f"{mark} {level} {detail.capitalize():<10}", style), count)
            rows.append(row.rstrip())
        summary = self._summary(width > _NARROW)
        if height > len(rows) + len(summary):
            rows.append(Content())
        rows += summary
        faults = (each for each in reversed(self.state.story.incidents) if not each.was_asked_for)
        if latest := [_told(fault, width) for fault in islice(faults, max(0, height - len(rows) - 2))]:
            rows += [Content(), Content.styled("Latest faults", "bold"), *latest]
        return rows

    def _active(self) -> set[int]:
        """Return the level last applied while healing, and otherwise the levels that the last step ran with."""
        state, step = self.state, self.state.last_step
        if state.state == "healing":
            return {state.heals[-1].level} if state.heals else set()
        if step is None or state.ended:
            return set()
        split = step.micro_batch < self._batch()[0]
        checkpointed = step.recompute != ("on" if state.settings.get("training.gradient_checkpointing") else "off")
        checkpointed |= self._streams
        return {level for level, in_use in ((2, split), (3, checkpointed)) if in_use}

    def _batch(self) -> tuple[float, float]:
        """Return the most rows in a micro-batch, and how many such micro-batches make a step."""
        accumulation = self.state.number("training.gradient_accumulation_steps")
        per_sample = 2 if self.state.objective == "dpo" else 1
        if self.state.settings.get("training.batch_size") == "auto":
            return per_sample * AUTOMATIC_BATCH_SIZE * accumulation, 1
        return per_sample * self.state.number("training.batch_size"), accumulation

    def _details(self) -> dict[int, str]:
        state, number = self.state, self.state.number
        if not state.settings:
            return dict.fromkeys(LEVEL_NAMES, "")
        flush: events.Heal | None = next((heal for heal in reversed(state.heals) if heal.level == 1), None)
        batch, accumulation = self._batch()
        micro = next((heal.micro_batch[1] for heal in reversed(state.heals[-200:]) if heal.micro_batch), batch)
        split = f"→{micro}×{math.ceil(batch * accumulation / micro)}" if 0 < micro < batch else ""
        return {
            1: size(flush.freed_mb or 0) if flush else "",
            2: f"{batch}×{accumulation}{split}",
            3: self._rung(),
            4: f"p{number('healing.clamp_percentile'):g} = {state.clamp_length:,}" if state.clamp_length else "",
            5: f"at {number('healing.spike_factor'):g} × ema",
        }

    @property
    def _streams(self) -> bool:
        return bool(self.state.ready and self.state.ready.streamed_layers)

    def _rung(self) -> str:
        """Name the rung of level 3 that is being tried, or else the highest that the last step ran on."""
        state, step = self.state, self.state.last_step
        latest = next((heal for heal in reversed(state.heals[-2:]) if heal.rung), None)  # a flush follows each OOM
        if state.state == "healing" and latest and latest.step == state.heals[-1].step:
            return mode_of(latest.rung)
        mode = (mode_of(step.rung) if step.rung else step.recompute) if step else ""
        return "streaming" if self._streams and mode not in EXACT_RUNGS else mode

    def _summary(self, is_wide: bool) -> list[Content]:
        state, loss = self.state, self.state.data_loss
        skipped, excluded = loss.samples_skipped - len(loss.excluded), len(loss.excluded)
        counts = {"clamped": loss.samples_clamped, "skipped": skipped, "excluded": excluded}
        first, *others = [f"{count:,} {what}" for what, count in counts.items() if count] or ["none"]
        facts = [
            ("certified", f"step {state.certified[-1]:,}" if state.certified else "none yet", ""),
            ("data lost", first, "$warning" if loss.entries else "$success"),
            *(("", each, "$warning") for each in others),
        ]
        if loss.tokens_dropped:
            facts.append(("", counted(loss.tokens_dropped, "token"), "$warning"))
        if state.lr_scale != 1:
            facts.append(("LR scale", f"×{state.lr_scale:.3g}", "$warning"))
        if state.step and not self.link.has_gaps:
            facts.append(
                ("goodput", f"{state.goodput:.0%}{f' of {duration(state.wall_seconds)}' if is_wide else ''}", "")
            )
        return [Content.assemble((f"{label:<10}", FAINT), (text, style)) for label, text, style in facts]


def _told(incident: Incident, width: int) -> Content:
    kind, cost = incident.kind.replace("_", " "), duration(incident.seconds)
    if incident.injected:
        kind += " drill"
    step = f"{incident.step:<{9 if width > _NARROW else 4},} "
    room = width - len(step) - len(kind)
    return Content.assemble((step, FAINT), kind, (cost.rjust(room) if len(cost) < room else "", FAINT))
