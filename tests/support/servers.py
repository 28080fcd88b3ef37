"""S3 and Prefect servers on loopback, for tests and benchmarks."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

SECRET = "dummy-secret-4f1c9a"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition: Callable[[], Any], seconds: float = 240) -> Any:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return found


def answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True


class Server:
    """It can be stopped and started again, on the same port and the same data."""

    def __init__(self, command: Sequence[str], url: str, env: dict[str, str]) -> None:
        self._command, self.url, self._env = command, url, env

    def start(self) -> None:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, env={**os.environ, **self._env}, **quiet)
        wait_for(lambda: answers(self.url) or self._process.poll() is not None)

    def stop(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> Server:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def prefect_server(home: Path) -> Server:
    port = free_port()
    app = "prefect.server.api.server:create_app"
    command = [sys.executable, "-m", "uvicorn", "--factory", app, "--port", str(port)]
    env = {
        "PREFECT_HOME": str(home),
        "PREFECT_UI_ENABLED": "0",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "DO_NOT_TRACK": "1",
    }
    return Server(command, f"http://127.0.0.1:{port}/api", env)


def s3_server(folder: Path) -> Server:
    """SeaweedFS if SAFELIGHT_TEST_WEED names its program; else moto, which forgets all when it stops."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    if weed := os.environ.get("SAFELIGHT_TEST_WEED"):
        folder.mkdir(parents=True, exist_ok=True)
        ports = {
            f"{part}.port{kind}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        options = {
            **ports,
            "s3.port": port,
            "s3.port.iceberg": 0,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 500,
        }
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    env = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": SECRET}
    return Server(command, f"http://127.0.0.1:{port}", env)


def s3_environment(server: Server) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def make_bucket(name: str) -> Any:
    """With `s3_environment` in force. Returns a file system."""
    import s3fs

    system = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

    def is_writable() -> bool:
        try:
            system.makedirs(name, exist_ok=True)
            # SeaweedFS holds up one of its first writes until it has all its volumes, for so long that s3fs
            # sends it again. The first try then lands later, over whatever has replaced the file meanwhile.
            for number in range(8):
                system.pipe_file(f"{name}/.ready/{number}", os.urandom(2**16))
        except OSError:
            return False
        return True

    wait_for(is_writable)
    return system
