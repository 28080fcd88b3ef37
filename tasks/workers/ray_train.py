"""The ranks of a training as workers of Ray Train, which places them and starts them again after a loss.

Each runs a `WorkerProcess`, as a local rank does. They resume from the store, so Ray keeps no checkpoints.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import tempfile
import threading
import time
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import ray.train
import ray.train.collective
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ...configs.errors import RESUMES, Stopped, counted
from ...store.background import heartbeat
from ...store.events import Note
from ...trainer.protocol.messages import Message, Receiver, Saved, UsingGraphs
from ...trainer.protocol.requests import Job, Reply, Request
from .process import STOPPING, WorkerFailed, WorkerProcess, worker_log
from .ranks import GRACE_SECONDS, is_final, rank_environment
from .ray_cluster import check_inputs_are_here, connected, wants_gpus

_RESTARTS = 2  # after which Ray gives up, and is asked again only if a checkpoint was saved meanwhile
_POLL_SECONDS, _SILENT_SECONDS, _PLACING_SECONDS = 0.25, 10, 30
_ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}  # the cluster ends with that one


@dataclass
class _Started:
    pass


@dataclass
class _Ended:
    rank: int
    reply: Any = None
    error: Exception | None = None


class _Relay:
    """An actor between the ranks and the run: their messages go one way, and a stop the other."""

    def __init__(self) -> None:
        self._messages: list[Message | _Started | _Ended] = []
        self._is_stopped, self._heard = False, -math.inf

    def put(self, message: Message | _Started | _Ended) -> None:
        self._messages.append(message)

    def is_stopped(self) -> bool:
        """The first rank asks all the time, and so shows that it is running."""
        self._heard = time.monotonic()
        return self._is_stopped

    def take(self, is_stopped: bool) -> tuple[list[Message | _Started | _Ended], bool]:
        """The new messages, and whether the ranks are running."""
        messages, self._messages, self._is_stopped = self._messages, [], is_stopped
        return messages, time.monotonic() - self._heard < _SILENT_SECONDS


def _free_address() -> tuple[str, int]:
    with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as listener:
        return host, listener.getsockname()[1]


def _gloo_interface() -> dict[str, str]:
    """Ray's own. Gloo would take that of the host's name, which on Debian and Ubuntu is the loopback."""
    host, interfaces = ray.util.get_node_ip_address(), psutil.net_if_addrs()
    names = [
        name for name, addresses in interfaces.items() if any(each.address == host for each in addresses)
    ]
    return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", names[0])} if names else {}


def _run_rank(config: dict[str, Any]) -> None:
    relay, place = config["relay"], ray.train.get_context()
    rank, size = place.get_world_rank(), place.get_world_size()
    address = ray.train.collective.broadcast_from_rank_zero(None if rank else _free_address())
    environment = rank_environment(address, rank, size, place.get_local_rank(), place.get_local_world_size())
    worker = WorkerProcess(environment | _gloo_interface())

    def send(message: Message | _Started) -> None:
        if not rank or isinstance(message, UsingGraphs):
            relay.put.remote(message)

    def obey() -> None:
        if not rank and ray.get(relay.is_stopped.remote()):  # the others hear of it from the first
            worker.stop.set()

    send(_Started())
    with heartbeat(obey, _POLL_SECONDS), contextlib.closing(worker):
        try:
            check_inputs_are_here(config["job"].recipe, config["job"], config["request"])
            ended = _Ended(rank, worker.call(config["request"], config["job"], send))
        except Exception as error:
            ended = _Ended(rank, error=error)
        if rank and (not ended.error or isinstance(ended.error, Stopped)):  # the first may still be saving
            return
        ray.get(relay.put.remote(ended))
    if ended.error and not is_final(ended.error):
        raise ended.error  # and Ray starts all the ranks again


class _SharingGpus(Backend):
    share_cuda_visible_devices = True  # NCCL finds the fast links only to GPUs that it sees


class _Config(BackendConfig):
    backend_cls = _SharingGpus


def _fit(config: dict[str, Any], size: int, use_gpu: bool) -> str | None:
    """A task, since `fit` cannot be interrupted. Returns why Ray has given up, if it has."""
    with tempfile.TemporaryDirectory() as scratch:
        trainer = DataParallelTrainer(
            _run_rank,
            train_loop_config=config,
            backend_config=_Config(),
            scaling_config=ray.train.ScalingConfig(num_workers=size, use_gpu=use_gpu),
            run_config=ray.train.RunConfig(
                storage_path=scratch, failure_config=ray.train.FailureConfig(max_failures=_RESTARTS)
            ),
        )
        try:
            trainer.fit()
        except ray.train.TrainingFailedError as error:
            return str(error)
    return None


class _Training:
    """The run's side."""

    def __init__(
        self, request: Request[Any], job: Job, size: int, listener: Receiver, stop: threading.Event
    ) -> None:
        self._size, self._listener, self._stop = size, listener, stop
        self._use_gpu = wants_gpus(ray, job.recipe)
        self._relay = ray.remote(_Relay).options(**_ON_HEAD).remote()
        self._config = {"relay": self._relay, "request": request, "job": job}
        self._starts, self._last_running = 0, time.monotonic()
        self._failure: Exception | None = None
        self._deadline = math.inf
        self._fit()

    def _fit(self) -> None:
        task = ray.remote(_fit).options(**_ON_HEAD, max_retries=0)
        self._fitting, self._has_saved = task.remote(self._config, self._size, self._use_gpu), False

    def close(self) -> None:
        ray.cancel(self._fitting, force=True)
        ray.kill(self._relay)

    def _hear(self, message: Message | _Started) -> None:
        if not isinstance(message, _Started):
            self._has_saved |= isinstance(message, Saved)
            self._listener(message)
            return
        if self._starts:
            self._listener(
                Note(f"A training process was lost. Restart {self._starts} resumes from the last checkpoint.")
            )
        self._starts += 1

    def _fail(self, rank: int, error: Exception) -> None:
        if not is_final(error):
            worker_log.error("Rank %d failed: %s\n%s", rank, error, getattr(error, "log", ""))
            self._failure = self._failure if self._failure and is_final(self._failure) else error
        elif rank:  # if all have failed alike, the first gets to finish a save and to say so
            self._failure, self._deadline = error, min(self._deadline, time.monotonic() + GRACE_SECONDS)
        else:
            raise error

    def _wait_for_places(self) -> None:
        if self._stop.is_set():
            raise Stopped(RESUMES)
        if time.monotonic() - self._last_running > _PLACING_SECONDS:
            kind = "GPU" if self._use_gpu else "CPU"
            has = counted(int(ray.cluster_resources().get(kind, 0)), kind)
            self._listener(
                Note(f"Waiting for Ray to place {counted(self._size, 'worker')}; it has {has}.", "waiting")
            )

    def reply(self) -> Any:
        while True:
            is_over = bool(ray.wait([self._fitting], timeout=_POLL_SECONDS)[0])
            messages, is_running = ray.get(self._relay.take.remote(self._stop.is_set()))
            for message in messages:
                if not isinstance(message, _Ended):
                    self._hear(message)
                elif message.error:
                    self._fail(message.rank, message.error)
                else:
                    return message.reply
            if self._failure and is_final(self._failure) and (is_over or time.monotonic() > self._deadline):
                raise self._failure
            if is_over and not self._has_saved:
                raise self._failure or WorkerFailed(
                    "Ray could not keep the ranks running", ray.get(self._fitting) or "", maybe_gpu=False
                )
            if is_over:
                self._fit()
            elif is_running:
                self._last_running = time.monotonic()
            else:
                self._wait_for_places()


def call_on_ray(
    request: Request[Reply], job: Job, size: int, listener: Receiver, stop: threading.Event
) -> Reply:
    """The reply of the first of `size` ranks. If this is interrupted, they get to save first."""
    with (
        connected(job.recipe.cluster),
        contextlib.closing(_Training(request, job, size, listener, stop)) as training,
    ):
        try:
            return training.reply()
        except Exception:
            raise
        except BaseException:
            listener(Note(STOPPING))
            stop.set()
            try:
                training.reply()
            except Stopped as stopped:
                listener(Note(str(stopped)))
            raise
