"""Metrics and samples for TensorBoard, and through accelerate's trackers for MLflow and Weights & Biases."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate import tracking
from PIL import Image

from ..configs.errors import UserError
from ..configs.installing import install_extra
from ..configs.recipe import Recipe
from ..configs.section import flattened
from ..store.events import Step
from .context import WorkerContext
from .device import device_of
from .distributed import ProcessGroup
from .protocol.requests import TrackSamples, TrainRequest

_PROJECT = "safelight"
_MOST_DELETED_RUNS = 10


def check_installed(recipe: Recipe) -> None:
    wanted = dict.fromkeys(recipe.train.report_to, "train.report_to")
    for name, setting in (
        wanted | ({"tensorboard": "train.tensorboard"} if recipe.train.tensorboard else {})
    ).items():
        if not importlib.util.find_spec(name):
            raise UserError(f"{setting} needs: {install_extra(name)}")


class _MLflow:
    def __init__(self, recipe: Recipe, record: str, settings: Mapping[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own wait is minutes long
        import mlflow

        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        earlier: Any = mlflow.get_experiment_by_name(experiment) and mlflow.search_runs(
            experiment_names=[experiment], filter_string=f"tags.safelight = '{record}'", output_format="list"
        )
        run_id = earlier[0].info.run_id if earlier else None
        self.tracker = tracking.MLflowTracker(experiment, run_id=run_id, run_name=recipe.name)
        self.tracker.start()
        mlflow.set_tag("safelight", record)
        data = self.tracker.tracker.data
        self.last_step = data.metrics.get("step", 0)
        self.tracker.store_init_configuration({n: v for n, v in settings.items() if n not in data.params})
        # A parameter cannot be changed, as a longer run's `train.steps` would be.
        mlflow.set_tags({n: v for n, v in settings.items() if data.params.get(n, str(v)) != str(v)})

    def log(self, values: dict[str, float], step: int) -> None:
        self.tracker.log(values, step, synchronous=False)

    def log_image(self, path: str, step: int) -> None:
        self.tracker.log_artifact(path, "samples")

    def finish(self) -> None:
        import mlflow

        mlflow.flush_async_logging()
        self.tracker.finish()


class _WandB:
    def __init__(self, recipe: Recipe, record: str, settings: Mapping[str, Any]) -> None:
        project, quiet = os.environ.get("WANDB_PROJECT", _PROJECT), {"console": "off", "silent": True}
        for attempt in range(_MOST_DELETED_RUNS):  # a deleted run's id is never given out again
            own = f"{record}-{attempt}" if attempt else record
            self.tracker = tracking.WandBTracker(
                project, id=own, name=recipe.name, resume="allow", settings=quiet
            )
            try:
                self.tracker.start()
                break
            except Exception as error:
                # Some versions only try again until they time out, as they do when the server is down.
                may_be_deleted = "deleted" in str(error) or ("timed out" in str(error) and not attempt)
                if not may_be_deleted or attempt == _MOST_DELETED_RUNS - 1:
                    raise
        self.tracker.store_init_configuration(dict(settings))
        # Its own steps can only rise, and the samples of early checkpoints come last.
        self.tracker.run.define_metric("*", step_metric="train_step")
        self.last_step = self.tracker.run.summary.get("step", 0)

    def log(self, values: dict[str, float], step: int) -> None:
        self.tracker.log({**values, "train_step": step})

    def log_image(self, path: str, step: int) -> None:
        import wandb

        self.tracker.log({"samples": wandb.Image(path), "train_step": step})

    def finish(self) -> None:
        self.tracker.finish()


class Trackers:
    """One that fails is named and left out, as no log is worth a run."""

    def __init__(self, context: WorkerContext, record: str) -> None:
        self._context, recipe = context, context.recipe
        ProcessGroup(device_of(recipe))  # accelerate's logger needs its state
        self._open: dict[str, _MLflow | _WandB] = {}
        settings = flattened(recipe.model_dump(mode="json", exclude_none=True))
        for name in dict.fromkeys(recipe.train.report_to):
            with self._guarded(name):
                self._open[name] = (_MLflow if name == "mlflow" else _WandB)(recipe, record, settings)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            # Not its message, which may hold the server's URL with a password.
            self._context.alert(
                f"{name} cannot be logged to ({type(error).__name__}), so this goes on without it. "
                "Check its server and your login."
            )

    def each(self, work: Callable[[_MLflow | _WandB], object]) -> None:
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                work(tracker)

    def close(self) -> None:
        self.each(lambda tracker: tracker.finish())


@dataclass
class MetricsLog:
    """It passes the run's step events on. Steps that a resumed run repeats are not shown twice."""

    writer: Any = None
    trackers: Trackers | None = None

    def add(self, event: Step) -> None:
        step, values = event.step, {"loss": event.loss, **event.metrics}
        if self.writer:
            for name, value in values.items():
                self.writer.add_scalar(name, value, step)
        if self.trackers:
            self.trackers.each(
                lambda each: step > each.last_step and each.log({**values, "step": step}, step)
            )

    def add_image(self, pixels: np.ndarray, step: int) -> None:
        if self.trackers:
            with tempfile.TemporaryDirectory() as scratch:
                Image.fromarray(pixels).save(path := os.path.join(scratch, f"step{step:06d}.png"))
                self.trackers.each(lambda each: each.log_image(path, step))


@contextlib.contextmanager
def metrics_log(
    context: WorkerContext, request: TrainRequest, first: int, is_main: bool
) -> Iterator[MetricsLog]:
    recipe, log = context.recipe, MetricsLog()
    with contextlib.ExitStack() as stack:
        if is_main and recipe.train.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            folder = f"{recipe.train.tensorboard}/{recipe.name}-{request.checkpoints[-8:]}"
            log.writer = stack.enter_context(SummaryWriter(folder, purge_step=first + 1))
        if is_main and recipe.train.report_to:
            log.trackers = stack.enter_context(contextlib.closing(Trackers(context, request.record)))
        yield log


def track_samples(context: WorkerContext, request: TrackSamples) -> None:
    def log(tracker: _MLflow | _WandB) -> None:
        for step, scores in request.scores.items():
            tracker.log({f"evaluation/{name}": value for name, value in scores.items()}, step)
        for step, path in request.grids.items():
            tracker.log_image(path, step)

    with contextlib.closing(Trackers(context, request.record)) as trackers:
        trackers.each(log)
