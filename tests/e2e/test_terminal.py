"""`moro-tui` on a real pseudo-terminal."""

import os
import re
import signal
import sys
import termios
from contextlib import suppress

import pytest

from tests.support import warm
from tests.support.pty import Pty
from tests.support.warm import MORO_TUI
from tests.support.workshop import ENDLESS, assert_same_weights, wait_until


@pytest.fixture
def terminal(shop):
    opened = []

    def open_terminal(*arguments, **options):
        opened.append(Pty(*arguments, **options))
        return opened[-1]

    yield open_terminal
    for each in opened:
        each.close()
    if (run := shop.record()).run.has_trainer() and (pid := run.state.started.supervisor_pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def with_prelude(code):
    return sys.executable, "-c", f"{code}\nfrom moro_tui.cli import main\nmain()"


def test_after_a_hang_up_the_run_goes_on_and_another_terminal_steers_it(shop, terminal):
    run, first = shop.config(ENDLESS), terminal()
    first.until("TRAINING")
    first.hang_up()
    steps = len(run.losses)
    wait_until(lambda: len(run.losses) > steps + 50)
    second, watcher = terminal("attach", "run"), terminal("attach", "--read-only")
    watcher.until("read-only")
    watcher.press("pc")
    second.until("TRAINING")
    second.press("p")
    watcher.until("PAUSED")
    second.press("S")
    second.until("Stop training?")
    second.press("y")
    assert first.process.wait(60) == 75
    assert run.column("command", "action") == ["pause", "stop"]


def test_on_a_stalled_link_the_run_finishes_and_the_screen_catches_up(shop, terminal):
    run, tui = shop.config({"training.max_steps": 150}), terminal()
    tui.until("TRAINING")
    termios.tcflow(tui.slave, termios.TCOOFF)
    wait_until(lambda: run.events("finished"))
    termios.tcflow(tui.slave, termios.TCOON)
    tui.until("To use it")
    tui.press("q")
    assert tui.wait() == 0 and tui.is_restored


def test_sigterm_saves_and_restores_the_terminal_and_library_output_goes_to_a_log(shop, terminal):
    noise = (
        "import os, moro_core.launch.session as t; real = t.run_job\n"
        "t.run_job = lambda *given: (os.write(1, b'raw noise'), print('printed noise'), real(*given))[-1]"
    )
    run, tui = shop.config(ENDLESS), terminal(program=with_prelude(noise))
    tui.until("TRAINING")
    tui.until(run.run.output.exists)
    tui.process.terminate()
    assert tui.wait() == 75 and tui.is_restored
    assert b"noise" not in tui.output and b"Stopped by SIGTERM" in tui.output
    assert run.run.output.read_text().count("noise") == 2
    assert run.checkpoints[-1] == len(run.losses)


def test_leaving_it_running_hands_over_and_gives_the_shell_back(shop, terminal):
    run, tui = shop.config(ENDLESS), terminal()
    tui.until("TRAINING")
    tui.press("q")
    tui.until("leave it running")
    tui.press("l")
    assert tui.wait() == 0 and tui.is_restored and b"moro-tui attach" in tui.output
    steps = run.finished["step"]
    wait_until(lambda: len(run.losses) > steps + 3)
    assert run.column("step", "step")[: steps + 3] == list(range(1, steps + 4))
    assert run.state.started.supervisor_pid


POISON = (
    "import moro_core.engine.drills as d\n"
    "def strike(self, step):\n"
    "    if step == 6: raise RuntimeError('CUDA error: an illegal memory access was encountered')\n"
    "d.Drills.strike_the_process = strike"
)


@pytest.mark.parametrize("fault", ["hang", "poisoned context"])
def test_a_fault_that_needs_a_new_process_hands_over_and_the_monitor_comes_back(shop, terminal, fault):
    settings = {"training.save_steps": 2, "cluster.heartbeat_timeout": 2}
    unbroken, run = shop.train(settings, "unbroken"), shop.config(settings)
    tui = terminal("--inject", "hang@6") if fault == "hang" else terminal(program=with_prelude(POISON))
    tui.until("To use it")
    with open(f"/proc/{tui.process.pid}/maps") as maps:  # noqa: PTH123
        assert "libtorch" not in maps.read()
    tui.press("q")
    assert tui.wait() == 0 and tui.is_restored
    assert_same_weights(run, unbroken)


def test_a_dead_run_is_shown_as_such_and_a_key_resumes_it(shop, terminal):
    run = shop.config(ENDLESS)
    tui = terminal("--supervised")
    tui.until("TRAINING")
    os.kill(run.state.started.supervisor_pid, signal.SIGKILL)
    tui.until("The trainer has died. Press R")
    tui.press("\r")
    tui.until("could not say why")
    tui.press("?")
    tui.until(lambda: "could not say why" not in tui.text)
    tui.press("R")
    tui.until("Resume the run?")
    tui.press("y")
    tui.until("TRAINING")
    tui.press("q")
    tui.until("Quit?")
    tui.press("y")
    assert tui.wait() == 75


def test_a_plain_terminal_gets_no_unicode_and_no_colour(shop, terminal):
    shop.train({"project.name": "café \x1b[2J"}, inject=["nan@4"])
    tui = terminal("attach", "run", size=(60, 16), cold=True, LC_ALL="", LANG="C", NO_COLOR="1")
    tui.until("[SUCCESS]")
    assert tui.output.isascii() and r"caf? \x1b" in tui.text and "5 Roll back" in tui.text
    assert not re.search(rb"\x1b\[[0-9;]*[34]8;", tui.output)


def test_without_a_terminal_it_prints_log_lines(shop):
    shop.config()
    for arguments in ([], ["attach", "run"]):
        result = warm.run(MORO_TUI, *arguments)
        assert result.returncode == 0 and "Step 10/10" in result.stdout and "\x1b" not in result.stdout


def test_keys_that_arrive_together_neither_steer_nor_crash(shop, terminal):
    with shop.running() as run:
        run.command("pause")
        tui = terminal("attach", size=(60, 16))
        tui.until("q quit")
        tui.press("/checkpoint\r")
        tui.until('with "checkpoint"')
        for opener, shown in (("t", "Spike factor"), (":", "Search for commands")):
            tui.press(opener)
            tui.until(shown)
            tui.press("\r\r" if opener == "t" else "log scale")
            tui.until(lambda shown=shown: shown not in tui.text)
        tui.until("Key: l")
        tui.press("\r\r\r")
        tui.until(lambda: "Key: l" not in tui.text)
        tui.press("q")
        assert tui.wait() == 0
        assert run.column("command", "action") == ["pause"]


def test_editing_keys_that_arrive_together_keep_their_order(shop, terminal):
    with shop.running() as run:
        run.command("pause")
        tui = terminal("attach")
        tui.until("q quit")
        tui.press("t\x1549\x7f5\x1b[B0.3\r")  # Ctrl-U, a backspace, and the down arrow
        tui.until(lambda: run.events("command", action="set"))
        assert run.state.steered == {"healing.spike_factor": 45, "healing.lr_backoff": 0.3}


def test_a_failure_of_the_screen_is_told_and_training_goes_on(shop, terminal):
    failing = "import moro_tui.panes.chart as c; c.Chart._series = lambda *_: 1 / 0"
    run, tui = shop.config({"training.max_steps": 60}), terminal(program=with_prelude(failing))
    assert tui.wait() == 0 and tui.is_restored
    assert b"ZeroDivisionError" in tui.output and run.finished["status"] == "done"
