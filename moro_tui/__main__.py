import atexit

from moro_core.heap import here_to_stay, restart_with_a_tight_heap, spare_the_last_collections


def main() -> None:
    restart_with_a_tight_heap()
    atexit.register(spare_the_last_collections)
    with here_to_stay():
        from moro_tui import cli

    cli.main()


if __name__ == "__main__":
    main()
