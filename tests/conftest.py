import gc
import os

# Before any library loads. Tests reach nothing but servers that they start on loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DIFFUSERS_VERBOSITY="error",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    TQDM_DISABLE="1",
    TRANSFORMERS_VERBOSITY="error",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
os.environ.pop("PREFECT_API_URL", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # bit-for-bit results need one thread count everywhere

import contextlib

import pytest
import servers
import simulated_gpu
from project import InProcess, Project

simulated_gpu.prepare()
_LONGEST = ("test_learning.py", "test_manual.py", "test_run_screens.py")


@pytest.fixture(scope="session", autouse=True)
def _own_homes(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def project(tmp_path):
    """An empty one."""
    return Project(tmp_path)


@pytest.fixture
def filled(project):
    """One with four captioned images."""
    project.add_images(4)
    return project


@pytest.fixture
def fake(filled):
    """One whose worker has no torch, for what does not depend on a model's arithmetic."""
    from fake_worker import FakeWorker

    filled.worker = FakeWorker
    filled.set(model={"source": "miniature:sd15"})
    return filled


@pytest.fixture
def on_flux(request):
    """Gives `filled` the FLUX miniature, which is the quickest to build, where any model would do."""
    if "filled" in request.fixturenames:
        request.getfixturevalue("filled").set(model={"source": "miniature:flux"})


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    with servers.prefect_server(tmp_path_factory.mktemp("server")) as server:
        yield server.url


@pytest.fixture
def served(prefect_server, monkeypatch):
    """Commands use a running server, which also spares each the start of a temporary one."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    return prefect_server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in servers.s3_environment(server).items():
            patch.setenv(name, value)
        yield servers.make_bucket("tests")


@pytest.fixture
def in_process(request, monkeypatch):
    """The API's own sessions get the project's kind of worker too, and start no process."""
    project = request.getfixturevalue("project")
    for module in ("tasks.engine.session", "api.sampling"):
        monkeypatch.setattr(f"safelight.{module}.WorkerProcess", lambda: (project.worker or InProcess)())


@pytest.fixture(scope="session")
def scorers(tmp_path_factory):
    from scorers import save_scorers

    return save_scorers(tmp_path_factory.mktemp("scorers"))


@pytest.fixture(scope="session")
def lookers(tmp_path_factory):
    from scorers import save_lookers

    return save_lookers(tmp_path_factory.mktemp("lookers"))


@pytest.fixture
def plug_in():
    """Gives torch a simulated GPU with `Card`'s arguments, in the place of any earlier one."""
    if not simulated_gpu.prepare():
        pytest.skip("the simulated GPU needs Linux, torch's CPU build and a C++ compiler")
    from simulated_gpu.card import Card
    from simulated_gpu.driver import plugged_in

    with contextlib.ExitStack() as slot:

        def plug(**card):
            slot.close()
            return slot.enter_context(plugged_in(Card(**card)))

        yield plug


@pytest.fixture
def gpu(request):
    """CUDA for a test marked `gpu`: the machine's own, or else a simulated card."""
    import torch

    if not torch.cuda.is_available():
        request.getfixturevalue("plug_in")()
    return "cuda"


def pytest_collection_modifyitems(config, items):
    if gpu_tests := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        if not torch.cuda.is_available():  # simulated, they take far longer
            for item in gpu_tests:
                item.add_marker(pytest.mark.slow)
                if not item.get_closest_marker("simulated_daily"):
                    item.add_marker(pytest.mark.thorough)
    # The long ones first, so that none is left to run alone at the end.
    items.sort(key=lambda item: (item.path.name not in _LONGEST, not item.get_closest_marker("slow")))


def pytest_collection_finish():
    gc.freeze()  # as the worker does
