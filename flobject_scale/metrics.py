"""The figures of the batch work in this process. They are plain numbers, which `monitoring` exports on request."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class Metric:
    """One number about a run. Only the driver's main thread changes it."""

    name: str
    kind: Literal["counter", "gauge"]
    help: str
    value: float = 0

    def add(self, amount: float = 1) -> None:
        self.value += amount

    def set(self, value: float) -> None:
        self.value = value


@dataclass
class StageProgress:
    """How far a stage has come. One that runs several times in a command adds them up."""

    unit: str
    total: float = 0
    done: float = 0
    seconds: float = 0  # on the clock, up to its last result
    is_active: bool = False


COMMITS = Metric("commits", "counter", "Records written to the store's log.")
INPUTS_PROCESSED = Metric("inputs_processed", "gauge", "Inputs that extraction has tried.")
INPUTS_FAILED = Metric("inputs_failed", "gauge", "Of those, the ones that gave no frames.")
TASKS_WAITING = Metric("tasks_waiting", "gauge", "Tasks that wait for a Ray worker.")
WORKERS_READY = Metric("workers_ready", "gauge", "Ray workers that have passed their check, busy or idle.")
WORKERS_BUSY = Metric("workers_busy", "gauge", "Ray workers that have a task.")
WORKERS_LOST = Metric("workers_lost", "counter", "Ray workers that died or stalled with a task.")
NODES_REFUSED = Metric("nodes_refused", "counter", "Nodes that failed their check, or whose GPU did.")

METRICS = (
    COMMITS,
    INPUTS_PROCESSED,
    INPUTS_FAILED,
    TASKS_WAITING,
    WORKERS_READY,
    WORKERS_BUSY,
    WORKERS_LOST,
    NODES_REFUSED,
)
STAGES: dict[str, StageProgress] = {}  # by name, which becomes a label and so must not be a file's


def reset() -> None:
    """Forget the figures of earlier work."""
    STAGES.clear()
    for metric in METRICS:
        metric.set(0)
