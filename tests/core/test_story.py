"""What is told afterwards: `moro status`, and notifications."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moro_core.engine.step import HealedStep
from moro_core.run import events
from moro_core.run.faults import NeedsRestart
from tests.support.workshop import wait_until

SECRET = "hunter2secret"


def test_status_tells_each_fault_with_its_remedy_and_cost(shop, moro):
    run = shop.train({"training.save_steps": 2, "healing.certify_after": 2}, inject=["oom@2", "nan@8", "corrupt@9"])
    facts = json.loads(moro("status run --json").out)
    told = [(each["step"], each["kind"], each["steps_redone"]) for each in facts["incidents"]]
    assert told == [(2, "oom", 0), (8, "nan", 3), (9, "corruption", 0)]
    last_good, rejoined = run.events("step", step=7)[0], run.events("step", step=8)[0]
    assert facts["incidents"][1]["seconds"] == pytest.approx(rejoined["time"] - rejoined["seconds"] - last_good["time"])
    kept = sum({step["step"]: step["seconds"] for step in run.events("step")}.values())
    assert facts["goodput"] == pytest.approx(kept / (run.finished["time"] - run.events()[0]["time"]), rel=0.02)
    story = moro("status run").out
    assert "3 faults cost" in story and "Remedy: Rolled back from step 8 to checkpoint 4" in story


def test_a_rollback_that_was_asked_for_is_no_fault(shop, moro):
    with shop.running(inject=["oom@1"]) as run:
        wait_until(lambda: run.losses[1:])
        run.command("rollback")
    story = moro("status run").out
    assert "1 fault and 1 requested rollback cost" in story and "Directory    runs/run" in story


def test_a_fault_that_ends_the_process_is_charged_with_the_steps_that_the_resume_redoes(shop, monkeypatch):
    def lose_a_worker(event):
        if isinstance(event, events.Step) and event.step == 3:
            patched.setattr(HealedStep, "propose", fail)

    def fail(step, *_):
        step.journal.emit(events.WorkerLost(step=3, rank=1, host="here", pid=1, cause="crash", message="It died."))
        raise NeedsRestart("A worker is lost.")

    with monkeypatch.context() as patched:
        shop.train({"training.save_steps": 2}, on_event=lose_a_worker)
    [incident] = shop.train({"training.save_steps": 2}).state.story.incidents
    assert (incident.steps_redone, incident.remedies) == (1, ["Resumed from checkpoint 2"])


def test_a_pause_is_no_part_of_a_faults_cost(shop):
    with shop.running() as run:
        wait_until(lambda: run.losses[1:])
        for action in ("pause", "rollback"):
            run.command(action)
        time.sleep(0.5)
        run.command("resume")
        wait_until(lambda: not run.state.story.open)
    [incident], [rollback] = run.state.story.incidents, run.events("rollback")
    rejoined, resumed = run.events("step", step=incident.step)[-1], run.events("command", action="resume")[0]
    assert resumed["time"] > rollback["time"] + 0.5
    assert incident.seconds == pytest.approx(max(0, rejoined["time"] - rejoined["seconds"] - resumed["time"]), abs=0.25)


@pytest.fixture
def service():
    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.answer)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.received, server.answer, server.url = (
            [],
            200,
            f"json://me:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}",
        )
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("answer", [200, 403])
def test_notifications_are_sent_and_their_urls_kept_secret(shop, moro, service, caplog, answer):
    run, service.answer = shop.config({"notify.urls": [service.url]}), answer
    caplog.set_level("DEBUG", "apprise")
    result = moro("train --inject nan@3")
    assert result.code == 0
    assert [message["title"] for message in service.received] == [
        "moro: run rolled back from step 3 (nan) (drill)",
        "moro: run has finished",
    ]
    assert ("could not be sent" in result.out + result.err) == (answer != 200)
    assert SECRET not in result.out + result.err + caplog.text
    assert not any(SECRET.encode() in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


def test_giving_up_is_sent_to_the_url_in_the_environment(shop, moro, service, monkeypatch):
    shop.config({"healing.max_rollbacks": 0})
    monkeypatch.setenv("MORO_NOTIFY_URLS", service.url)
    assert moro("train --inject nan@3").code == 3
    assert [(message["title"], message["type"]) for message in service.received] == [("moro: run gave up", "failure")]


@pytest.mark.parametrize(
    "line",
    [
        f"train --set notify.urls=nonsense://{SECRET}",
        f"train --set notify.urls=[json://{SECRET}",
        f"train --set notify.urls={{{SECRET}:b}}",
        f"train --set json://{SECRET}",
        f"ctl run set notify.urls=json://{SECRET}",
    ],
)
def test_a_mistake_in_a_url_does_not_show_it(shop, moro, line):
    shop.config()
    result = moro(line)
    assert result.code == 2 and SECRET not in result.err
