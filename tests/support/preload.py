"""The imports that every warm process has done before it starts."""

from moro_core.heap import here_to_stay

with here_to_stay():
    import moro_core.cli.app
    import moro_core.distributed.leader
    import moro_core.launch.startup
    import moro_core.recipes.loading  # noqa: F401
    import tests.support.limits
    import tests.support.workshop  # noqa: F401
