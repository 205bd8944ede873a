"""What the keys that change a run do: ask where something would be lost, and then send the command."""

from functools import partial
from pathlib import Path
from typing import Any

from textual.app import App

from moro_core.errors import AlreadyFinished, BadInput
from moro_core.run.directory import RunDirectory
from moro_core.run.events import Worker
from moro_core.run.rollbacks import cost_of_going_back, price_of_a_rollback
from moro_core.run.state import RunState
from moro_core.text import listed, printable
from moro_tui.dialogs.question import Question
from moro_tui.link import Link

_MARGIN_STEP_MB = 128
_LEFT_OUT: dict[Path, set[str]] = {}


def rows_to_leave_out(run: RunDirectory) -> set[str]:
    """Return the rows that were excluded on the screen while a run had no trainer, for its clone or its resume."""
    return _LEFT_OUT.setdefault(run.path.resolve(), set())


def complain(app: App[Any], text: str) -> None:
    app.notify(printable(text), severity="warning", markup=False)


def offer_resume(app: App[Any], run: RunDirectory, state: RunState) -> None:
    from moro_tui.handover import resume_in_background

    rows = sorted(rows_to_leave_out(run) - set(state.excluded_rows))

    def resume() -> None:
        try:
            resume_in_background(run, rows)
        except (BadInput, AlreadyFinished) as problem:
            complain(app, str(problem))

    step = max(state.checkpoints, default=0)
    detail = "The trainer is killed first. " if state.state == "hung" else ""
    detail += "It goes on under a supervisor, in the background"
    detail += f", back at step {step}: that redoes {cost_of_going_back(state, step)}." if step < state.step else "."
    detail += f" It goes without {listed(rows)}." if rows else ""

    def start() -> None:
        app.notify("Starting a supervisor...")
        app.run_worker(resume, thread=True)

    app.push_screen(Question("Resume the run?", detail, {"y": ("resume", start)}))


class Steering:
    def __init__(self, app: App[Any], link: Link) -> None:
        self._app, self._link = app, link

    def send(self, action: str, *arguments: str, back_to: int | None = None) -> bool:
        try:
            self._link.send(action, *arguments, back_to=back_to)
        except BadInput as problem:
            complain(self._app, str(problem))
            return False
        return True

    def move_margin(self, direction: int) -> None:
        margin = int(float(self._link.setting("memory.safety_margin_mb") or 0))
        self.send("set", f"memory.safety_margin_mb={max(0, margin + direction * _MARGIN_STEP_MB)}")

    def roll_back(self, step: int | None = None) -> None:
        state = self._link.state
        if not self._is_steerable():
            return
        if (step := max(state.certified, default=None) if step is None else step) not in state.certified:
            complain(self._app, "Only a certified checkpoint can be rolled back to.")
            return
        detail = price_of_a_rollback(state, step or 0)
        choices = {"y": ("roll back", partial(self.send, "rollback", str(step)))}
        self._app.push_screen(Question(f"Roll back to step {step}?", detail, choices))

    def edit_thresholds(self) -> None:
        from moro_tui.dialogs.thresholds import Thresholds

        if self._is_steerable():
            state = self._link.state
            self._app.push_screen(Thresholds(state.settings, state.steered, partial(self.send, "set")))

    def drain(self, worker: Worker) -> None:
        if self._is_steerable():
            has_a_spare = any(each.state == "spare" for each in self._link.state.workers)
            after = "A spare takes its place." if has_a_spare else "No spare is ready, so the run goes on with fewer."
            detail = (
                f"It leaves {worker.host} after this step, until the run is launched again. No step is lost. {after}"
            )
            choices = {"y": ("drain", partial(self.send, "drain", str(worker.rank)))}
            self._app.push_screen(Question(f"Drain worker {worker.rank}?", detail, choices))

    def stop(self) -> None:
        if self._is_steerable():
            question, detail = "Stop training?", "A checkpoint is saved first, so no finished step is lost."
            if self._link.state.state == "queued":
                question, detail = "Take it out of the queue?", "It can still be started later."
            self._app.push_screen(Question(question, detail, {"y": ("stop", partial(self.send, "stop"))}))

    def resume(self) -> None:
        link = self._link
        if link.trainer:  # this process may still hold the GPU
            link.wants_resume = True
            self._app.exit()
        elif link.run:
            offer_resume(self._app, link.run, link.state)

    def leave(self) -> None:
        link = self._link
        if not link.owns_run or link.state.ended or (link.trainer and not link.trainer.is_alive()):
            self._app.exit()
            return
        detail = "Stop with a checkpoint, or leave the run training in the background. No finished step is lost."
        choices = {
            "y": ("stop and quit", partial(self._quit, leaves_it_running=False)),
            "l": ("leave it running", partial(self._quit, leaves_it_running=True)),
        }
        self._app.push_screen(Question("Quit?", detail, choices))

    def _quit(self, *, leaves_it_running: bool) -> None:
        """Ask for what quitting takes. The monitor closes once the trainer has saved."""
        link = self._link
        if link.trainer:
            reason = "to go on in the background" if leaves_it_running else "on request"
            link.trainer.stop.request(reason, hands_over=leaves_it_running)
            link.stopping = True
        elif leaves_it_running:
            self._app.exit()
        else:
            link.stopping = self.send("stop")

    def _is_steerable(self) -> bool:
        try:
            self._link.check_steerable()
        except BadInput as problem:
            complain(self._app, str(problem))
            return False
        return True
