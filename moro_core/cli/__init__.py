"""The `moro` command: one small file for each subcommand. Internal."""


def main() -> None:
    from moro_core.cli.app import app  # only here, so that the monitor does not wait for all the subcommands
    from moro_core.cli.shell import run_app

    run_app(app, "moro")
