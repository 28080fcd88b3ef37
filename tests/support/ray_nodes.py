"""A Ray cluster of several nodes on loopback, for tests and benchmarks."""

import contextlib
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
from servers import free_port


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


class Node:
    def __init__(self, *options):
        ports = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        own = ["--block", "--node-ip-address=127.0.0.1", "--object-store-memory=100000000", *ports, *options]
        command = [Path(sys.executable).with_name("ray"), "start", *own]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        next(line for line in self._process.stdout if "Ray runtime started" in line)

    def _processes(self):
        own = psutil.Process(self._process.pid)
        return [own, *own.children(recursive=True)]

    @property
    def runs_a_model(self):
        with contextlib.suppress(psutil.Error):
            return any("safelight.trainer.worker.server" in each.cmdline() for each in self._processes())
        return False

    def kill(self):
        """As if the machine were switched off."""
        if self._process.poll() is None:
            for each in self._processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            self._process.communicate()


class RayCluster:
    """A head that runs no work, and nodes of one CPU each. It needs `ray_environment`."""

    def __init__(self):
        port = free_port()
        self.address, self.nodes = f"127.0.0.1:{port}", []
        self._head = Node("--head", "--num-cpus=0", "--include-dashboard=false", f"--port={port}")

    def add_node(self):
        self.nodes.append(Node(f"--address={self.address}", "--num-cpus=1"))

    def replace(self, node):
        node.kill()
        self.nodes.remove(node)
        self.add_node()

    def close(self):
        for node in (*self.nodes, self._head):
            node.kill()
