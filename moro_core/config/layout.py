"""How many workers train a run, and where they find each other."""

import re
from dataclasses import dataclass

from moro_core.errors import BadInput

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 29400


@dataclass(frozen=True)
class Place:
    """A worker's place among those that share a machine."""

    slot: int
    among: int


@dataclass(frozen=True)
class Layout:
    per_node: int
    least_nodes: int = 1
    most_nodes: int = 1
    spares: int = 0  # on this node
    host: str = LOOPBACK  # of torch's TCP store
    port: int = 0  # 0: the workers are on one machine, and their store is a file
    rank: int | None = None  # of this worker, if torchrun has placed it
    least_shards: int = 0  # the fewest workers that have room for the model between them; 0: it is not sharded

    @classmethod
    def parse(cls, per_node: int, nodes: str, endpoint: str | None, spares: int) -> "Layout":
        counts = re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", nodes.strip())
        if not counts or not 1 <= int(counts[1]) <= int(counts[2] or counts[1]):
            raise BadInput(f"--nnodes {nodes}: write a number of machines, or the least and the most, such as 2:32.")
        least, most = int(counts[1]), int(counts[2] or counts[1])
        if endpoint is None:
            if most > 1:
                raise BadInput(f"--nnodes {nodes} needs --rdzv-endpoint HOST:PORT, the address of one of the machines.")
            return cls(per_node, spares=spares)
        address = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", endpoint.strip(), re.ASCII)
        if not address or not 0 < int(address[3] or _USUAL_PORT) < 2**16:
            raise BadInput(f"--rdzv-endpoint {endpoint}: write HOST:PORT, such as 10.0.0.1:{_USUAL_PORT}.")
        if set(host := address[1] or address[2]) <= set("0.:"):
            raise BadInput(f"--rdzv-endpoint {endpoint} would listen on every interface. Name one machine's address.")
        return cls(per_node, least, most, spares, host, int(address[3] or _USUAL_PORT))

    @property
    def is_torchruns(self) -> bool:
        return self.rank is not None

    @property
    def most_workers(self) -> int:
        return self.most_nodes * self.per_node

    @property
    def least_workers(self) -> int:
        """The fewest workers that hold the model, and cannot be on fewer machines than `least_nodes`."""
        return max(self.least_shards, (self.least_nodes - 1) * self.per_node + 1)

    @property
    def processes(self) -> int:
        """The number of workers on this node, spares included."""
        return self.per_node + self.spares

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def flags(self) -> str:
        """The flags that every node of a run must share."""
        flags = f"--nproc-per-node {self.per_node} --nnodes {self.least_nodes}:{self.most_nodes}"
        return f"{flags} --rdzv-endpoint {self.endpoint}" if self.port else flags
