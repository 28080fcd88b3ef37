"""The train stage."""

from __future__ import annotations

import functools
import time
from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..configs.errors import UserError
from ..data import entries, images
from ..data.items import Item
from ..data.models.weights import parameter_count
from ..data.scan import digests_of
from ..store.keys import digest, key_of
from ..store.promotions import Promotions
from ..store.results import Draft, Result
from ..trainer.pictures import model_inputs
from ..trainer.trajectory import Trajectory
from .bucket import bucket_inputs
from .child import ChildFailed
from .gallery import Gallery, label_of
from .inputs import described, method_inputs
from .stage import Stage, Work
from .text import notes_on_cut_captions

VERSION = 1
# These decide where phases end. `Trajectory` keys each checkpoint on as much of that as lies behind it.
_LENGTHS = ("steps", "epochs", "cycles", "train_text_encoder_cycles")
_HOW = ("executor", "fuse", "compile", "device", "memory_gib", "gradient_checkpointing")
_WATCHING = ("sample_every", "tensorboard")
_SAVING = ("save_every", "save_every_epochs", "keep_checkpoints")


def _rounded(number: float) -> float:
    return round(number, 2) if number >= 1 else float(f"{number:.2g}")


class TrainStage(Stage):
    name = "train"
    after = ("latents", "text")

    @functools.cached_property
    def _data(self) -> str:
        """Without the images that no bucket takes, so that removing one of those trains nothing again."""
        bucketed = self.run.results.get("bucket")
        problems = self.run.bucketing.problems if not bucketed or bucketed.info["problems"] else None
        if problems is None or not len(unfit := problems.filter(problems["skipped"])["image"]):
            return self.run.summary["pairs"]
        used = self.run.items.filter(pc.invert(pc.is_in(self.run.items["image"], unfit.combine_chunks())))
        return digests_of(list(map(Item, *(column.to_pylist() for column in used.columns))), [])["pairs"]

    def _own_inputs(self) -> dict[str, Any]:
        recipe, run = self.recipe, self.run
        digests, captions = run.digests, recipe.captions.keyed("clip_skip")
        if recipe.captions.varies and not recipe.caches_text:
            captions["variants"] = "endless"
        return {
            "versions": [VERSION, images.VERSION, entries.LATENTS_VERSION, entries.TEXT_VERSION],
            "data": self._data,
            "buckets": {**bucket_inputs(run), **recipe.buckets.keyed(), "images": None},
            "captions": captions,
            "cache precision": recipe.cache.precision,
            "validation share": recipe.validation.share,
            "prior weight": recipe.prior and recipe.prior.weight,
            "model": model_inputs(recipe, run.model, digests),
            "method": method_inputs(run),
            "train": {
                **recipe.train.keyed(*_LENGTHS, *_HOW, *_WATCHING, *_SAVING),
                "batch_size": recipe.whole_batch,
            },
            "seed": recipe.seed,
            **(
                {"timestep_range counts": "timesteps"} if self._cuts_flow and not self._kept_quantiles else {}
            ),
        }

    @property
    def _cuts_flow(self) -> bool:
        return self.run.model.family.is_flow and self.recipe.train.timestep_range != (0, 1000)

    @functools.cached_property
    def _kept_quantiles(self) -> bool:
        """Whether the store's result is from release 0.1, which took a flow's range for one of quantiles."""

        def is_stored(quantiles: bool) -> bool:
            stage = TrainStage(self.run)
            stage._kept_quantiles = quantiles
            result = self.store.latest(self.name, key_of([self.name, stage.inputs()]))
            return bool(result and not self.store.damage(result))

        return self._cuts_flow and not self.since and is_stored(True) and not is_stored(False)

    def corrections(self, result: Result) -> list[str]:
        return ["train.timestep_range counts timesteps, and not their quantiles"] * self._kept_quantiles

    def _lengths(self) -> dict[str, Any]:
        lengths = {
            name: value for name, value in self.recipe.train.keyed().items() if name in _LENGTHS + _SAVING
        }
        lengths["embedding_steps"] = self.recipe.method.embedding_steps
        return {
            "lengths": lengths,
            "check": {**self.recipe.check.keyed("gate"), **self.recipe.validation.keyed("share")},
        }

    @functools.cached_property
    def _origin(self) -> dict[str, Any]:
        """The checkpoint to start from. A promoted model that this same job made is not built on again,
        or every night would train, changed or not.
        """
        job = key_of([self._own_inputs(), self._lengths()])
        current = Promotions(self.store, self.recipe.promoted_name).current
        if self.recipe.train.start_from == "base" or not current:
            return {"job": job, "start": None}
        latest = {"weights": current["weights"], "manifest": current["checkpoint"]}
        return {"job": job, "start": current["start"] if current["job"] == job else latest}

    def _trajectory_inputs(self) -> dict[str, Any]:
        start = self._origin["start"]
        return {**self._own_inputs(), **({"starting weights": start["weights"]} if start else {})}

    def inputs(self) -> dict[str, Any]:
        return {**self._trajectory_inputs(), **self._lengths()}

    def lease_name(self, key: str) -> str:
        return self._kind  # runs of different lengths share checkpoints

    @property
    def _kind(self) -> str:
        return f"checkpoint-{key_of(self._trajectory_inputs())}"

    def claims(self) -> list[str]:
        return [f"results/{self._kind}"]

    def _trajectory(self) -> Trajectory:
        return Trajectory(self.store, self._kind, self.recipe, self.run.corpus, self.since)

    def figures(self) -> dict[str, Any]:
        """The length of the run, which needs no key."""
        corpus, train = self.run.corpus, self.recipe.train
        steps, items = corpus.steps * train.cycles, corpus.column("item")
        epochs = steps * train.accumulation / corpus.epoch.batches
        return {
            "steps": steps,
            "epochs": _rounded(epochs),
            "views_per_image": _rounded(epochs * corpus.epoch.views / len(np.unique(items[corpus.trained]))),
            "held_out": len(np.unique(items[corpus.held_out])),
        }

    def _checkpoint_bytes(self) -> int:
        """Roughly: only torch can count an adapter's weights. At rank 16 they are 1 in 60 of SDXL's."""
        method, model = self.recipe.method, self.run.model
        share = 1 if method.trains_base else (method.rank or 0) / 16 / 60
        return int(12 * share * parameter_count(model.components[model.family.denoiser]))

    def outlook(self) -> Work:
        trajectory, figures = self._trajectory(), self.figures()
        done = max((checkpoint.info["step"] for checkpoint in trajectory.checkpoints()), default=0)
        if isinstance(wish := self.recipe.export.checkpoint, int) and wish > trajectory.total:
            raise UserError(f"export.checkpoint: the run has only {trajectory.total:,} steps. Lower it.")
        remark = f"{trajectory.total:,} steps"
        if done:
            remark += f", going on from {done:,}"
        elif not self.since and any(c.info["role"] == "final" for c in self.store.results(trajectory.kind)):
            schedule = self.recipe.train.schedule
            why = (
                "the phases end elsewhere"
                if schedule == "constant"
                else f"the {schedule} schedule depends on the total"
            )
            remark += f"; starts over, as {why}"
        saved = min(
            self.recipe.train.keep_checkpoints, -(-(trajectory.total - done) // trajectory.save_every)
        )
        return Work(
            trajectory.total - done, done, remark, {**figures, "bytes": saved * self._checkpoint_bytes()}
        )

    def build(self, draft: Draft) -> Work:
        outlook = self.outlook()
        notes = [] if self.recipe.caches_text else notes_on_cut_captions(self.run)
        if self.recipe.validation.share and not outlook.details["held_out"]:
            notes.append("validation.share holds out none of these images. Raise it, or add images.")
        if (epochs := outlook.details["epochs"]) < 1:
            notes.append(f"These steps show only {epochs:.0%} of the data. Raise train.steps to use it all.")
        for note in notes:
            self.run.note(note)
        started, answer = int(time.time()), self._train_with_previews()
        kept = [checkpoint for checkpoint in self._trajectory().kept() if not self.store.damage(checkpoint)]
        if not kept or kept[-1].info["step"] != answer["steps"]:
            raise self.store.stale(f"results/{self._kind}")
        for checkpoint in kept:
            draft.uses.update(checkpoint.needs)
            draft.uses[checkpoint.manifest] = digest(self.store.folder.read(checkpoint.manifest))
        if answer["ended_because"]:
            notes.append(f"Training ended at step {answer['steps']:,}, because {answer['ended_because']}.")
        draft.info.update(notes=notes, started=started, trajectory=self._kind, origin=self._origin)
        draft.info["checkpoints"] = [described(checkpoint) for checkpoint in kept]
        details = {**self.figures(), **answer}
        return Work(answer["steps"] - answer["resumed_at"], answer["resumed_at"], outlook.remark, details)

    def _train_with_previews(self) -> dict[str, Any]:
        """Training pauses for each, so that the two never share the card. Resuming is exact."""
        trajectory, every = self._trajectory(), self.recipe.train.sample_every
        done = max((checkpoint.info["step"] for checkpoint in trajectory.checkpoints()), default=0)
        parts = []
        for pause in (*(range(done - done % every + every, trajectory.total, every) if every else ()), None):
            parts.append(self.train_to(pause))
            if pause is None or parts[-1]["ended_because"]:
                break
            gallery = Gallery(self.run, [described(trajectory.checkpoints()[-1])])
            if gallery.rows:
                with self.store.draft() as draft:
                    gallery.draw(draft)
                location = self.run.journal.attach(f".{label_of(pause)}.png", gallery.grid(label_of(pause)))
                self.run.note(f"Pictures at step {pause:,}: {location}")
        totals = {
            name: dict(sum((Counter(part[name]) for part in parts), Counter())) for name in ("reads", "pace")
        }
        return {**parts[-1], "resumed_at": parts[0]["resumed_at"], **totals}

    def train_to(self, pause: int | None) -> dict[str, Any]:
        """A failed capture can leave CUDA unusable, so the eager executor then gets a process of its own."""
        run, start = self.run, self._origin["start"]
        try:
            return run.in_ranks("loop.train", kind=self._kind, pause=pause, start=start and start["manifest"])
        except ChildFailed as error:
            if not (error.maybe_gpu and run.has_used_graphs) or run.recipe.train.executor == "eager":
                raise
            cause = str(error).splitlines()[0]
            run.note(f"Training with CUDA graphs failed ({cause}). It goes on eagerly in a new process.")
        train = run.recipe.train.model_copy(update={"executor": "eager", "fuse": False, "compile": False})
        run.recipe = run.recipe.model_copy(update={"train": train})
        return run.in_ranks("loop.train", kind=self._kind, pause=pause, start=start and start["manifest"])
