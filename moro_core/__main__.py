from moro_core.cli import main

main()
