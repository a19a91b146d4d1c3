"""Ray's own autoscaler, making its nodes on this machine.

Ray's `AutoscalingCluster` is not used: it ends every Ray process on the machine, and needs a file that the wheel lacks.
"""

import json
import os
import tempfile
from pathlib import Path

from ray.autoscaler._private.fake_multi_node import node_provider as fake

from flobject_scale.cluster.session import environment


class Provider(fake.FakeMultiNodeProvider):
    """Also gives each node the memory of its group."""

    def _create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        others = {name: amount for name, amount in resources.items() if name != "memory"}
        with self.lock, environment({"RAY_OVERRIDE_RESOURCES": json.dumps({"memory": resources["memory"]})}):
            super()._create_node_with_resources_and_labels(node_config, tags, count, others, labels)


def autoscaled_head(groups, gcs_port):
    """Sets up this process's environment for a head with an autoscaler, and returns that head's arguments."""
    kinds = groups | {fake.FAKE_HEAD_NODE_TYPE: ({"CPU": 0}, 0)}
    config = {
        "cluster_name": "loopback",
        "max_workers": sum(most for _, most in groups.values()),
        "idle_timeout_minutes": 10,
        "provider": {
            "type": "external",
            "module": f"{__name__}.Provider",
            "gcs_address": f"127.0.0.1:{gcs_port}",
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            name: {"resources": resources | {"object_store_memory": 80 * 2**20}, "node_config": {}, "max_workers": most}
            for name, (resources, most) in kinds.items()
        },
        "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in ("setup", "head_setup", "worker_setup", "worker_start_ray")},
    }
    path = Path(tempfile.mkdtemp(dir=os.environ.get("RAY_TMPDIR")), "autoscaler.yaml")
    path.write_text(json.dumps(config))
    os.environ.update(RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="1", AUTOSCALER_UPDATE_INTERVAL_S="1")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    ids = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), fake.FAKE_HEAD_NODE_ID)
    return {"autoscaling_config": str(path), "no_monitor": False, "include_dashboard": False, "env_vars": ids}
