from moro_core.heap import restart_with_a_tight_heap


def main() -> None:
    restart_with_a_tight_heap()
    from moro_tui import cli

    cli.main()


if __name__ == "__main__":
    main()
