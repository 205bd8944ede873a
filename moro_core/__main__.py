import atexit

from moro_core.heap import here_to_stay, restart_with_a_tight_heap, spare_the_last_collections


def main() -> None:
    restart_with_a_tight_heap()  # before the imports, which would be paid for twice
    atexit.register(spare_the_last_collections)
    with here_to_stay():
        from moro_core import cli
        from moro_core.cli import app  # noqa: F401 (`main` needs it)

    cli.main()


if __name__ == "__main__":
    main()
