"""The worker process: its pipes, and how its failures are classified, logged and retried."""

import json
import logging
import os
import platform
import signal
import sys
import threading

import pyarrow as pa
import pytest
import safetensors.numpy
import torch
from botocore.exceptions import EndpointConnectionError
from project import ask, on_progress
from servers import wait_for
from standins import fail_unless_eager

from safelight.configs import SafelightError, load_recipe
from safelight.configs.redaction import redacted
from safelight.models.sources import MINIATURES, find_model
from safelight.store.events import Note
from safelight.store.failures import message_of
from safelight.tasks.engine.context import StageContext
from safelight.tasks.engine.retries import is_transient
from safelight.tasks.workers import process, ranks
from safelight.tasks.workers.process import WorkerFailed, WorkerProcess
from safelight.trainer.device import Runtime, is_out_of_memory
from safelight.trainer.executors.verify import CudaContextCorrupted
from safelight.trainer.protocol.messages import Refusal
from safelight.trainer.protocol.requests import REQUESTS, DescribeDevice, DescribeMachine, TrainRequest
from safelight.trainer.worker import server
from safelight.trainer.worker.handlers import HANDLERS

SECRET = "dummy-secret-7be2d0"
# Python imports this as it starts, so each worker gets these handlers in place of the real ones.
PLANTED = """
import errno, os, sys, types, warnings

def look(context, request):
    import torch
    warnings.warn_explicit("The NVIDIA driver\\n is too old", UserWarning, torch.cuda.__file__, 1)
    warnings.warn("a library's remark")
    return requests.MachineInfo(os.read(0, 1).decode(), {}, None)

def allocate(context, request):
    if "expandable_segments" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        raise RuntimeError("CUDA driver error: operation not supported")
    return requests.DeviceInfo("allocated", None, None)

def fail(context, request):
    if os.path.exists("failed"):
        raise OSError(errno.ENOSPC, "No space left on device")
    open("failed", "w").close()
    raise ConnectionError("the store refused " + os.environ["AWS_SECRET_ACCESS_KEY"])

def crash(context, request):
    import faulthandler
    faulthandler._sigsegv()

if "safelight.trainer.worker.server" in sys.orig_argv:
    from safelight.trainer.protocol import requests
    handlers = {
        requests.Ping: lambda *_: None,
        requests.DescribeMachine: look,
        requests.DescribeDevice: allocate,
        requests.CheckDevice: lambda *_: None,
        requests.CacheLatents: fail,
        requests.TrainRequest: crash,
    }
    sys.modules["safelight.trainer.worker.handlers"] = types.SimpleNamespace(
        handle=lambda context, request: handlers[type(request)](context, request)
    )
"""
TRAIN = TrainRequest("checkpoints", None, None, [])


@pytest.fixture
def job(filled):
    return StageContext.of(filled.open(), "train").job()


@pytest.fixture
def planted(tmp_path_factory, monkeypatch):
    """A worker that has the functions above."""
    folder = tmp_path_factory.mktemp("planted")
    (folder / "sitecustomize.py").write_text(PLANTED)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(process, "_expandable_segments_failed", threading.Event())
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    worker = WorkerProcess()
    yield worker
    worker.close()


def reply_to(error, job, monkeypatch):
    """What the worker sends when its function raises `error`."""

    def fail(context, request):
        raise error

    sent = []
    monkeypatch.setitem(HANDLERS, DescribeDevice, fail)
    message = {"request": REQUESTS.dump(DescribeDevice()), "job": job.model_dump(mode="json")}
    server._Server(sent.append, threading.Event()).serve(message)
    return sent[-1]


def raised_by(work):
    with pytest.raises(Exception) as caught:
        work()
    return caught.value


@pytest.mark.thorough
def test_libraries_get_no_pipe_warnings_arrive_and_a_crash_leaves_a_traceback(planted, job, monkeypatch):
    heard, logged, handler = [], [], logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    monkeypatch.setattr(process.worker_log, "handlers", [handler])
    watchdog = threading.Timer(120, planted.kill)  # a read of the parent's pipe would never return
    watchdog.start()
    try:
        assert planted.call(DescribeMachine(), None, heard.append).device == ""
    finally:
        watchdog.cancel()
    assert heard == [Note("torch warns: The NVIDIA driver is too old")]
    assert "UserWarning: a library's remark" in logged[-1]
    with pytest.raises(WorkerFailed, match="crashed") as caught:
        planted.call(TRAIN, job, heard.append)
    assert caught.value.maybe_gpu
    assert "in crash" in logged[-1]


@pytest.mark.parametrize(
    ("status", "text", "out_of_memory", "maybe_gpu"),
    [
        (0xC0000005, "crashed (status 0xC0000005)", False, True),
        (3, "crashed (status 0x3)", False, True),
        (0xC000012D, "ran out of memory", True, False),
        (1, "ended with status 1", False, False),
        (-signal.SIGTERM, "ended with status -15", False, False),
    ],
)
def test_an_exit_status_is_explained(status, text, out_of_memory, maybe_gpu):
    error = process._death(status, "")
    assert text in str(error)
    assert (error.out_of_memory, error.maybe_gpu) == (out_of_memory, maybe_gpu)


def test_a_torch_that_cannot_be_imported_is_named_and_not_retried(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "torch cannot be imported" in reply_to(None, job, monkeypatch).arguments[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux asks for expandable segments")
@pytest.mark.thorough
def test_a_driver_without_expandable_segments_gets_a_worker_without_them(planted, job, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    assert not process._wants_expandable_segments()
    monkeypatch.setattr(platform, "release", lambda: "6.10.14-linuxkit")
    heard = []
    assert planted.call(DescribeDevice(), job, heard.append).name == "allocated"
    assert "expandable segments" in heard[0].message
    assert not process._wants_expandable_segments()


def test_the_hosts_allocator_counts_as_out_of_memory():
    assert is_out_of_memory(raised_by(lambda: torch.empty(2**60, dtype=torch.uint8)))
    assert is_out_of_memory(RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9"))
    assert is_out_of_memory(OSError("The paging file is too small. (os error 1455)"))
    assert not is_out_of_memory(raised_by(lambda: torch.ones(2) @ torch.ones(3)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_a_refusal_whichever_library_meets_it(job, monkeypatch, tmp_path):
    import resource

    def through_arrow():
        with pa.OSFile("/dev/full", "wb") as file:
            file.write(bytes(100))

    def through_safetensors():  # it writes beside its target, so a limit on size stands in for the device
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, limits[1]))
        try:
            safetensors.numpy.save_file({"a": torch.zeros(2**24).numpy()}, tmp_path / "weights")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    on_windows = safetensors.SafetensorError("I/O error: Nicht genug Speicherplatz. (os error 112)")
    for error in (raised_by(through_arrow), raised_by(through_safetensors), on_windows):
        reply = reply_to(error, job, monkeypatch)
        assert reply == Refusal(SafelightError.__name__, [message_of(error)])
        assert "Make room" in message_of(error)


def test_a_full_disk_in_the_flows_own_process_is_not_retried():
    assert is_transient(ConnectionResetError(104, "Connection reset by peer"))
    assert not is_transient(OSError(28, "No space left on device"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "falls_back"),
    [
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), True),
        (CudaContextCorrupted("a capture could not be ended"), True),
        (EndpointConnectionError(endpoint_url="http://127.0.0.1/cuda-graphs"), False),
        (OSError(5, "CUDA error, says the name of a file"), False),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.thorough
def test_only_a_failure_of_the_gpu_path_is_followed_by_eager_training(filled, monkeypatch, error, falls_back):
    def failure(job):
        reply = reply_to(error, job, monkeypatch)
        return WorkerFailed(reply.message, maybe_gpu=reply.maybe_gpu)

    executors = fail_unless_eager(monkeypatch, failure)
    if falls_back:
        assert "CUDA graphs failed" in filled.run("train").notes
    else:
        with pytest.raises(WorkerFailed):
            filled.run("train")
    assert executors == ["auto", "eager"][: 1 + falls_back]


def test_one_ranks_outage_is_not_hidden_by_the_broken_connection_that_it_causes(filled, monkeypatch):
    def call(self, *_):
        if self._env["RANK"] == "0":
            raise WorkerFailed("RuntimeError: Connection closed by peer")
        raise WorkerFailed("EndpointConnectionError", maybe_gpu=False)

    monkeypatch.setattr(WorkerProcess, "call", call)
    with pytest.raises(WorkerFailed, match="EndpointConnectionError"):
        job = StageContext.of(filled.open(cluster={"processes": 2}), "train").job()
        ranks.call_on_all_ranks(WorkerProcess(), TRAIN, job, print)


def test_a_failure_of_another_rank_alone_fails_the_work(filled, monkeypatch):
    def call(self, *_):
        if self._env["RANK"] == "1":
            raise SafelightError("only the second has seen it")

    monkeypatch.setattr(WorkerProcess, "call", call)
    job = StageContext.of(filled.open(cluster={"processes": 2}), "train").job()
    with pytest.raises(SafelightError, match="only the second"):
        ranks.call_on_all_ranks(WorkerProcess(), TRAIN, job, print)


@pytest.mark.slow
@pytest.mark.thorough
def test_prefects_log_gets_the_traceback_and_a_full_disk_ends_the_retries(
    filled, planted, served, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    filled.write()
    done = filled.cli("run", "recipe.toml", "--until", "latents", status=1)
    assert done.stderr.count("An attempt failed") == done.stderr.count("Make room") == 1

    def logs():
        return json.dumps(ask(served, "logs/filter", {"sort": "TIMESTAMP_DESC"}))

    wait_for(lambda: "sitecustomize.py" in logs(), 20)
    assert "in fail" in logs()
    assert SECRET not in logs() + done.stdout + done.stderr


def test_credentials_are_masked_and_the_rest_stays(monkeypatch):
    monkeypatch.setenv("FSSPEC_S3", json.dumps({"secret": SECRET, "endpoint_url": "http://127.0.0.1:9000"}))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    text = (
        f"false {SECRET} at http://127.0.0.1:9000/a?X-Amz-Signature=abc 'http://me:word@localhost' Bearer abc"
    )
    assert redacted(text) == "false *** at http://127.0.0.1:9000/a?*** 'http://***@localhost' Bearer ***"


def test_the_demo_runs_on_the_cpu_of_a_machine_with_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("the driver was asked"))
    recipe = load_recipe(MINIATURES.parent / "recipe.toml")
    runtime = Runtime.of(recipe, find_model(recipe.model))
    assert runtime.device.type == "cpu"
    assert runtime.peak_memory["host"] > 2**20


@pytest.mark.slow
def test_a_stop_cuts_into_a_long_piece_of_work_and_keeps_what_is_finished(filled, monkeypatch):
    (site := filled.root / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import itertools, time\n"
        "from safelight.store.packs import PackWriter\n"
        "add, count = PackWriter.add, itertools.count()\n"
        "def slow(*arguments):\n"
        "    while next(count) >= 2:\n"
        "        open('stuck', 'w').close()\n"
        "        time.sleep(0.05)\n"
        "    add(*arguments)\n"
        "PackWriter.add = slow\n"
    )
    monkeypatch.chdir(filled.root)

    def interrupt(stage, done):
        if (stage, done) == ("latents", 2) and wait_for((filled.root / "stuck").exists):
            raise KeyboardInterrupt

    filled.worker = lambda: WorkerProcess({"PYTHONPATH": os.pathsep.join([str(site), *sys.path])})
    with pytest.raises(KeyboardInterrupt):
        filled.run("latents", listener=on_progress(interrupt))
    assert filled.plan().counts("latents") == (2, 2)
