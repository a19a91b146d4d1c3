"""All that a pool asks of Ray. No call takes longer for there being more workers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from flobject_scale.cluster.session import session
from flobject_scale.cluster.worker import WorkerProcess

Resources = Mapping[str, float]  # under Ray's names: "CPU", "GPU" and "memory"


class Reply(NamedTuple):
    """How a call on an actor ended."""

    token: Any  # that the caller gave
    value: Any = None
    error: BaseException | None = None  # that the called code raised, and would raise again
    loss: str = ""  # why the actor died, if it did


class Connection:
    """Starts, calls and ends actors. Replies arrive in one queue, so nothing polls the calls that are under way."""

    def __init__(self, address: str | None, cpus: int | None) -> None:
        self._address = address
        self._cpus = cpus
        self._replies = SimpleQueue[tuple[Any, Future, Any]]()

    @contextmanager
    def opened(self) -> Iterator[bool]:
        """Join or start Ray for the block, and yield whether more nodes may join, which is so unless it is embedded."""
        with session(self._address, self._cpus) as is_embedded:
            yield not is_embedded

    def nodes(self) -> dict[str, Resources]:
        """Return the resources of each live node that has a CPU, by its id."""
        import ray

        live = (node for node in ray.nodes() if node["Alive"])
        return {node["NodeID"]: node["Resources"] for node in live if node["Resources"].get("CPU")}

    def start(self, resources: Resources, avoided_nodes: Collection[str]) -> Any:
        """Request an actor, and return its handle at once. It starts when a node has these resources free."""
        labels = {"ray.io/node-id": f"!in({','.join(avoided_nodes)})"} if avoided_nodes else None
        return self._actor_class.options(
            num_cpus=resources.get("CPU", 0),
            memory=resources.get("memory", 0),
            num_gpus=resources.get("GPU", 0),
            label_selector=labels,
        ).remote()

    def share(self, function: Callable) -> Any:
        """Pickle a function, with any arguments bound to it, once for all its calls. Each node fetches it once."""
        import ray

        return ray.put(function)

    def check(self, actor: Any, shared_check: Any, token: Any) -> None:
        """Have an actor run a health check. The reply's value is its node's id, and the check's result."""
        self._await(actor.check.remote(shared_check), token)

    def call(self, actor: Any, shared_function: Any, task: Any, token: Any) -> None:
        """Have an actor run a task. The reply's value is its pickled result, or one of this package's errors."""
        self._await(actor.call.remote(shared_function, task), token)

    def replies(self, timeout: float) -> list[Reply]:
        """Return the replies that have arrived, after waiting up to `timeout` seconds for the first."""
        arrived = []
        with suppress(Empty):
            arrived.append(self._replies.get(timeout=max(timeout, 0)))
            while True:
                arrived.append(self._replies.get_nowait())
        return [_reply(token, future) for token, future, _ in arrived]

    def kill(self, actor: Any) -> None:
        import ray

        ray.kill(actor)

    @cached_property
    def _actor_class(self) -> Any:
        """Ray exports a class each time that it is decorated, so that is done once."""
        import ray

        return ray.remote(WorkerProcess)

    def _await(self, reference: Any, token: Any) -> None:
        # The callback holds the reference, since Ray frees a result that nothing refers to.
        reference.future().add_done_callback(lambda future: self._replies.put((token, future, reference)))


def _reply(token: Any, future: Future) -> Reply:
    from ray.exceptions import RayError, RayTaskError

    error = future.exception()
    if error is None:
        return Reply(token, future.result())
    if isinstance(error, RayError) and not isinstance(error, RayTaskError):
        return Reply(token, loss=str(error).strip().rpartition("\n")[2] or type(error).__name__)
    return Reply(token, error=error)
