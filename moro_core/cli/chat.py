"""`moro chat`"""

import json
import sys
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from moro_core.cli.model_options import (
    BaseModel,
    Device,
    NewTokens,
    Overrides,
    Step,
    chosen_step,
    reporting_to,
    starting_pytorch,
)
from moro_core.cli.printer import Printer
from moro_core.cli.shell import Run
from moro_core.data.turns import Turn
from moro_core.errors import BadInput
from moro_core.text import printable

if TYPE_CHECKING:
    from moro_core.evaluation.chat import Chat

_MOST_TOKENS = 1024
_HELP = """\
/base, /tuned   switch the model; the conversation stays
/retry          have the last message answered again
/system TEXT    set the system prompt; without TEXT, go back to the run's
/clear          start a new conversation
/quit           leave, as Ctrl-D does. Ctrl-C ends an answer.
A line that ends with \\ goes on in the next. To begin a message with /, put a space before it."""


def chat(
    run: Run,
    step: Step = None,
    base: Annotated[bool, typer.Option("--base", help="Begin with the base model.")] = False,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Print the answer to this, and exit.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt in place of the run's.")] = None,
    max_new_tokens: NewTokens = None,
    device: Device = None,
    model: BaseModel = None,
    overrides: Overrides = None,
    json_lines: Annotated[bool, typer.Option("--json-lines", hidden=True)] = False,
) -> None:
    """Talk to a run's model. The run need not have finished, and the answers are greedy."""
    if prompt is not None and not prompt.strip():
        raise BadInput("--prompt is empty. Give it a message, or leave it out to chat.")
    if prompt is None and sys.stdin is None:
        raise BadInput("There is no input to read. Pass --prompt TEXT.")
    chosen = chosen_step(run, step, model, device, overrides)
    with ExitStack() as held:
        with closing(Printer(sys.stderr)) as printer:
            journal, progress = reporting_to(printer, chosen)
            with starting_pytorch(progress):
                from moro_core.evaluation.chat import open_chat
            opened = held.enter_context(open_chat(chosen, device, journal, progress))
            talk = (_TalkInJsonLines if json_lines else _Talk)(opened, system, max_new_tokens)
            journal.inform(f"The tuned model is that of step {chosen.step:,} of {chosen.state.total_steps:,}")
        talk.run_command("/base" if base else "/tuned")
        if prompt:
            talk.say(prompt)
        else:
            talk.until_the_end()


class _Talk:
    """A conversation on the terminal. Only answers go to stdout."""

    def __init__(self, chat: "Chat", system: str | None, most_tokens: int | None) -> None:
        self._chat, self._system, self._most_tokens = chat, system, most_tokens or _MOST_TOKENS
        self._turns: list[Turn] = []
        self._last_asked: tuple[list[Turn], str] | None = None  # the turns before a message, and that message

    def until_the_end(self) -> None:
        if sys.stdin.isatty():
            with suppress(ImportError):
                # It gives `input` a history and editing, and keeps a pasted text of several lines in one message.
                import_module("readline").parse_and_bind("set enable-bracketed-paste on")
            _tell("/base and /tuned switch the model, /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                if (line := self._read()).strip() in {"/quit", "/exit", "/bye"}:
                    return
                if line.startswith("/"):
                    self.run_command(line)
                elif line.strip():
                    self.say(line.strip())
            except BadInput as problem:
                _tell(f"[ERROR] {problem}")
            except KeyboardInterrupt:
                _tell("")
            except EOFError:
                return

    def run_command(self, line: str) -> None:
        command, _, text = line.strip().partition(" ")
        match command.lower():
            case "/base":
                self._chat.models.use("base")
            case "/tuned":
                self._chat.models.use("tuned")
            case "/retry" if self._last_asked:
                self._turns, message = self._last_asked
                self.say(message)
            case "/retry":
                _tell("There is no message to answer again.")
            case "/system":
                self._system = text.strip()
            case "/clear":
                self._turns, self._last_asked = [], None
            case "/help" | "/?":
                _tell(_HELP)
            case _:
                _tell(f"{command} is not a command.\n{_HELP}")

    def say(self, message: str) -> None:
        if message.encode(errors="ignore").decode() != message:
            raise BadInput("The message has bytes that are not text. Set the terminal to UTF-8.")
        pieces, question = list[str](), Turn("user", message)
        self._last_asked = [*self._turns], message

        def show(piece: str) -> None:
            if piece := piece if pieces else piece.lstrip():
                pieces.append(piece)
                self._write(piece)

        system = [Turn("system", self._system)] if self._system else []
        try:
            has_stopped = self._chat.answer([*system, *self._turns, question], self._most_tokens, show)
        finally:
            if pieces:  # even a part of an answer belongs to the conversation
                self._turns += [question, Turn("assistant", "".join(pieces).strip())]
        print(flush=True)
        if not has_stopped:
            _tell("[WARN] The answer was cut at its limit. --max-new-tokens sets that.")

    def _write(self, piece: str) -> None:
        sys.stdout.write("\t".join(map(printable, piece.split("\t"))) if sys.stdout.isatty() else piece)
        sys.stdout.flush()

    def _read(self) -> str:
        is_seen = sys.stdin.isatty() and sys.stdout.isatty()
        lines = [input(f"{self._chat.models.side}> " if is_seen else "")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], input("... " if is_seen else "")
        return "\n".join(lines)


class _TalkInJsonLines(_Talk):
    """A conversation with the monitor, which has to know where an answer ends."""

    def _write(self, piece: str) -> None:
        print(json.dumps({"text": piece}), flush=True)

    def _read(self) -> str:
        print(json.dumps({"ready": self._chat.models.side}), flush=True)
        return input()


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
