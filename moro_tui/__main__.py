from moro_tui.cli import main

main()
