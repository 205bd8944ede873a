"""The imports that every warm process has done before it starts."""

from importlib import import_module

from moro_core.heap import here_to_stay

with here_to_stay():
    for name in ("moro_core.cli", "moro_core.training.language_run", "moro_core.cluster.roles", "tests.support.limits"):
        import_module(name)
    import_module("tests.support.workshop")
