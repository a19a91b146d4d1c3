"""A cluster's nodes: how many workers fit on them, and which of them have failed a health check."""

import math
import time
from typing import NamedTuple

from flobject_scale.cluster.connection import Connection, Resources

_LOOK_SECONDS = 2.0  # between looks at the cluster
_WHOLE_NODE = 0.9  # nodes of one type report slightly different amounts of memory


class Needs(NamedTuple):
    """What one kind of worker reserves: a CPU and `memory` bytes, or else a share of a GPU.

    A GPU worker borrows its CPU and memory from a worker of the same node, which rests meanwhile. It can therefore
    start on a node that is full, and nothing is lost if the GPU turns out to be unusable.
    """

    memory: int = 0
    gpu: float = 0
    is_tested: bool = False  # whether torch must be able to use the GPU. A user's code may use another library

    @property
    def resources(self) -> Resources:
        return {"GPU": self.gpu} if self.gpu else {"CPU": 1, "memory": self.memory}


class Nodes:
    """The live nodes, as of a look a few seconds ago at most."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._live: dict[str, Resources] = {}
        self._looked_at = -math.inf
        self._unfit: set[str] = set()
        self._with_unusable_gpus: set[str] = set()
        self._places: dict[Needs, dict[str, int]] = {}  # by node, since the last change
        self._capacities: dict[Needs, int] = {}
        self._most_memory = 0.0

    def __contains__(self, node: str) -> bool:
        return node in self._live

    @property
    def are_all_unfit(self) -> bool:
        return self._live.keys() <= self._unfit

    @property
    def are_all_gpus_unusable(self) -> bool:
        """Whether some GPUs have failed their check, and no node has others."""
        return bool(self._with_unusable_gpus) and not self.capacity(Needs(gpu=1, is_tested=True))

    def look(self, *, at_once: bool = False) -> bool:
        """Read the list of nodes again if it is old, and return whether it has changed."""
        if not at_once and time.monotonic() < self._looked_at + _LOOK_SECONDS:
            return False
        live = self._connection.nodes()
        self._looked_at = time.monotonic()
        if live == self._live:
            return False
        self._live = live
        self._forget_capacities()
        return True

    def avoid(self, node: str, *, only_gpus: bool) -> bool:
        """Keep workers, or only GPU workers, off a node from now on. Returns whether that is news."""
        avoided = self._with_unusable_gpus if only_gpus else self._unfit
        is_news = node not in avoided
        avoided.add(node)
        self._forget_capacities()
        return is_news

    def avoided_by(self, needs: Needs) -> set[str]:
        """Return the live nodes that a kind of worker must stay off."""
        avoided = self._unfit | self._with_unusable_gpus if needs.is_tested else self._unfit
        return avoided & self._live.keys()

    def memory_of(self, node: str) -> float:
        return self._live.get(node, {}).get("memory", 0)

    def offered_memory(self, wanted: int) -> int | None:
        """Return the bytes that a worker can reserve: those wanted, or most of the largest node. None with no node."""
        if self.are_all_unfit:
            return None
        return wanted if wanted <= self._most_memory else int(self._most_memory * _WHOLE_NODE)

    def places(self, needs: Needs) -> dict[str, int]:
        """Return how many workers of a kind fit on each node that they may use."""
        if needs not in self._places:
            avoided = self.avoided_by(needs)
            self._places[needs] = {
                node: _fitting(needs, offered) for node, offered in self._live.items() if node not in avoided
            }
        return self._places[needs]

    def capacity(self, needs: Needs) -> int:
        """Return how many workers of a kind fit on all nodes together."""
        if needs not in self._capacities:
            self._capacities[needs] = sum(self.places(needs).values())
        return self._capacities[needs]

    def _forget_capacities(self) -> None:
        self._places = {}
        self._capacities = {}
        self._most_memory = max(map(self.memory_of, self._live.keys() - self._unfit), default=0)


def _fitting(needs: Needs, offered: Resources) -> int:
    """Return how many workers fit on a node. Each keeps a CPU busy, even one that reserves none."""
    counts = [offered.get(name, 0) / amount for name, amount in needs.resources.items() if amount]
    return int(min(*counts, offered["CPU"]) + 1e-6)  # a fraction such as 1 / 3 must not round down
