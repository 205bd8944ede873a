import atexit
import gc

from moro_core.heap import here_to_stay, restart_with_a_tight_heap


def main() -> None:
    restart_with_a_tight_heap()
    atexit.register(gc.freeze)
    with here_to_stay():
        from moro_tui import cli

    cli.main()


if __name__ == "__main__":
    main()
