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

import pytest
import servers
from project import Project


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
def scorers(tmp_path_factory):
    from scorers import save_scorers

    return save_scorers(tmp_path_factory.mktemp("scorers"))


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse-gpu", action="store_true", help="without CUDA, replay the GPU tests on the CPU"
    )


@pytest.fixture
def gpu(monkeypatch):
    """The device of a test marked `gpu`. In a rehearsal it is the CPU, with the stand-in for graphs."""
    import standins
    import torch

    if torch.cuda.is_available():
        return "cuda"
    standins.record_with(monkeypatch)
    return "cpu"


def pytest_collection_modifyitems(config, items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_tests:
        import torch

        for item in gpu_tests:
            is_rehearsed = config.getoption("--rehearse-gpu") and "gpu" in item.fixturenames
            if not (torch.cuda.is_available() or is_rehearsed):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    # The long ones first, so that none is left to run alone at the end.
    items.sort(key=lambda item: (item.path.name != "test_learning.py", not item.get_closest_marker("slow")))


def pytest_collection_finish():
    gc.freeze()  # as the worker does
