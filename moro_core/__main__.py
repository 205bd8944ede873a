from moro_core.heap import restart_with_a_tight_heap


def main() -> None:
    restart_with_a_tight_heap()  # before the imports, which would be paid for twice
    from moro_core import cli

    cli.main()


if __name__ == "__main__":
    main()
