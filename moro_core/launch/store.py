"""torch's store, in a process of its own, so that it outlives any worker or supervisor."""

import time

from torch.distributed import TCPStore

from moro_core.run.directory import RunDirectory


def serve(run: RunDirectory, address: str, port: int, listener: int) -> None:
    """Until the run has no members. Given no bound socket, the store would listen on every interface."""
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    while run.has_members():
        time.sleep(0.25)
    del store
