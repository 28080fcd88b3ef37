"""MLflow against a server on loopback, and Weights & Biases offline."""

import sys

import pytest
import servers

from safelight.configs.errors import Stopped

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_flux")]


def interrupted_and_resumed(project, tracker):
    project.set(train={"steps": 4, "report_to": [tracker]}, evaluate={"prompts": ["a star"]})
    with pytest.raises(Stopped):
        project.run("train", stop_at=2)
    assert "cannot be logged" not in project.run("evaluate").notes


@pytest.mark.thorough
def test_a_resumed_or_longer_run_continues_its_record_in_mlflow(filled, monkeypatch):
    import mlflow

    port, root = servers.free_port(), filled.root
    options = f"--port {port} --workers 1 --backend-store-uri sqlite:///{root}/mlflow.db"
    options += f" --artifacts-destination {root}/artifacts"
    command, url = [sys.executable, "-m", "mlflow", "server", *options.split()], f"http://127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    with servers.Server(command, url, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}):
        interrupted_and_resumed(filled, "mlflow")
        filled.run("train", train={"steps": 5})
        client = mlflow.MlflowClient(url)
        (run,) = client.search_runs([client.get_experiment_by_name("safelight").experiment_id])
        losses = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss"))
        assert losses == list(enumerate(filled.metrics(), 1))
        assert (run.data.params["method.rank"], run.data.tags["train.steps"]) == ("16", "5")
        assert "evaluation/training_image_loss" in run.data.metrics
        assert [each.path for each in client.list_artifacts(run.info.run_id, "samples")] == [
            "samples/step000004.png"
        ]
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    assert "mlflow cannot be logged to" in filled.run("train", seed=1).notes


@pytest.mark.thorough
def test_a_resumed_run_keeps_its_id_in_wandb(filled, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(filled.root))
    try:
        interrupted_and_resumed(filled, "wandb")
    finally:
        wandb.teardown()
    logs = list(filled.root.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1
    written = b"".join(path.read_bytes() for path in logs)
    assert all(text.encode() in written for text in ("method.rank", repr(filled.metrics()[-1])))
    assert list(filled.root.glob("wandb/offline-run-*/files/media/images/samples*.png"))
