"""The Ray actor that runs a pool's tasks."""

import os
import pickle
import socket
from collections.abc import Callable
from typing import Any

from flobject_scale.cluster.gpu_access import holds_gpu
from flobject_scale.cluster.pool import one_thread
from flobject_scale.errors import FlobjectError


class UnusableGpuError(FlobjectError):
    """A worker passed its health check in everything but the GPU that it holds."""


class WorkerProcess:
    """A worker process. It uses one thread, and sees a GPU only if it has reserved a share of one."""

    def __init__(self) -> None:
        if not holds_gpu():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves all in view, and every worker would take the first
        self._limits = one_thread()

    def call(self, function: Callable[[Any], Any], task: Any) -> bytes | FlobjectError:
        """Return a task's pickled result, or one of this package's errors for the driver to raise."""
        try:
            return pickle.dumps(function(task), pickle.HIGHEST_PROTOCOL)
        except FlobjectError as error:
            return error  # raised here, it would reach the user wrapped in a traceback

    def check(self, health_check: Callable[[], Any]) -> tuple[str, Any]:
        """Run a health check, and return this node's id and the check's result. Any error counts against the node."""
        try:
            verdict = health_check()
        except FlobjectError as error:
            verdict = error
        except Exception as error:
            verdict = FlobjectError(f"node {socket.gethostname()}: its check failed with {error!r}")
        return node_id(), verdict


def node_id() -> str:
    """Return Ray's id of the calling worker's node, or "" outside Ray."""
    import ray

    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
