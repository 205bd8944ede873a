"""The subcommands of `moro`."""

from typing import Annotated

import typer

from moro_core.cli import chat, compare, ctl, data, doctor, evaluate, export, init, launch, plan, samples, status, train
from moro_core.cli.shell import new_app, show_version

app = new_app(help="A self-healing fine-tuning trainer.", no_args_is_help=True)
app.command("init")(init.init)
app.command("train")(train.train)
app.command("launch")(launch.launch)
app.command("data")(data.data)
app.command("plan")(plan.plan)
app.command("ctl")(ctl.ctl)
app.command("status")(status.status)
app.command("samples")(samples.samples)
app.command("compare")(compare.compare)
app.command("eval")(evaluate.evaluate)
app.command("chat")(chat.chat)
app.command("export")(export.export)
app.command("doctor")(doctor.doctor)
app.command("supervisor", hidden=True)(launch.supervisor)
app.command("worker", hidden=True)(launch.worker)
app.command("store", hidden=True)(launch.store)


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=show_version, help="Show the version.")] = False,
) -> None: ...
