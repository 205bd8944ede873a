import pytest

from tests.support import warm


@pytest.fixture
def start():
    """Starts `moro`, and ends what is left of it after the test."""
    processes = []

    def start(*arguments, **options):
        processes.append(warm.Process([warm.MORO, *arguments], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
