"""A Ray cluster of several nodes on loopback. It has a process of its own, because Ray keeps global state."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.support.s3 import free_port


@contextmanager
def ray_cluster(environment, groups=None):
    """A head that takes no tasks. `tell` takes "add [NAME=VALUE]", "remove" for the oldest, or "have COUNT".

    With `groups`, {name: (resources of a node, most nodes)}, Ray's autoscaler adds the nodes, starting from none.
    """
    gcs_port, port, path = free_port(), free_port(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = (
        os.environ
        | environment
        | {"PATH": path, "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, "-m", __name__, str(port), str(gcs_port), json.dumps(groups)],
        env=env,
        text=True,
        cwd=Path(__file__).parents[2],
        **pipes,
    ) as keeper:

        def tell(order):
            print(order, file=keeper.stdin, flush=True)
            assert "done\n" in keeper.stdout

        tell("wait")
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", address=f"127.0.0.1:{gcs_port}", tell=tell)


def main():
    from ray.cluster_utils import Cluster

    from flobject_scale.cluster.session import environment
    from tests.support.autoscaler import autoscaled_head

    small = {"object_store_memory": 80 * 2**20}
    quick = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    head = {"num_cpus": 0, "include_dashboard": True, "dashboard_port": int(sys.argv[1]), "_system_config": quick}
    if groups := json.loads(sys.argv[3]):
        head |= autoscaled_head(groups, sys.argv[2])
    cluster = Cluster(initialize_head=True, head_node_args=head | small | {"gcs_server_port": int(sys.argv[2])})
    nodes = []

    def add(variables):
        with environment(dict(variable.split("=") for variable in variables)):
            folder = tempfile.mkdtemp(dir=os.environ.get("RAY_TMPDIR"))
            nodes.append(cluster.add_node(num_cpus=1, temp_dir=folder, **small))

    def remove():
        cluster.remove_node(nodes.pop(0), allow_graceful=False)

    for order, *words in map(str.split, sys.stdin):
        if order == "add":
            add(words)
        elif order == "remove":
            remove()
        elif order == "have":  # nodes that are there stay, since each takes seconds to start
            while len(nodes) > int(words[0]):
                remove()
            while len(nodes) < int(words[0]):
                add([])
        print("done", flush=True)
    family = psutil.Process().children(recursive=True)  # the autoscaler's nodes would outlive it
    cluster.shutdown()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    main()
