"""A Ray cluster of several nodes on loopback, for tests and benchmarks."""

import contextlib
import secrets

import psutil


def ray_environment(home):
    """For every process that starts or joins a cluster."""
    # Without this file Ray asks cloud metadata services where it is, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }


def _processes(node):
    found = []
    for info in (info for infos in node.all_processes.values() for info in infos):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [own := psutil.Process(info.process.pid), *own.children(recursive=True)]
    return found


def runs_a_model(node):
    with contextlib.suppress(psutil.Error):
        return any("safelight.trainer.worker.server" in each.cmdline() for each in _processes(node))
    return False


def _switch_off(node):
    for each in _processes(node):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


class RayCluster:
    """A head that runs no work, and nodes of one CPU each. It needs `ray_environment`."""

    def __init__(self):
        from ray.cluster_utils import Cluster

        self._cluster, self.nodes = Cluster(), []
        self._head = self._cluster.add_node(num_cpus=0, include_dashboard=False, node_ip_address="127.0.0.1")
        self.address = self._cluster.address

    def add_node(self):
        self.nodes.append(self._cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1"))

    def replace(self, node):
        """As an autoscaler would, after a machine is lost."""
        _switch_off(node)
        self.nodes.remove(node)
        self.add_node()

    def close(self):
        for node in self.nodes:
            _switch_off(node)
        self._cluster.shutdown()
