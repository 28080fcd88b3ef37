"""The train stage."""

from __future__ import annotations

import itertools
import time
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ...configs.data import Buckets
from ...configs.errors import UserError
from ...data import cache_entries, images
from ...data.buckets import VERSION as BUCKETS_VERSION
from ...data.scan import table_digests
from ...models.files.weights import component_digest
from ...store.folder import Folder
from ...store.keys import changes, digest, key_of
from ...store.leases import Lease
from ...store.liveness import pinned_checkpoints
from ...store.results import Draft, Result
from ...store.tables import table_bytes
from ...trainer import sizing
from ...trainer.checkpoint_manager import INT8_MARK, CheckpointManager
from ...trainer.protocol.requests import TrainRequest
from ...trainer.protocol.samples import model_inputs
from .. import resuming
from ..checkpoint_files import CheckpointFiles
from ..engine.caching import check_room
from ..engine.inputs import (
    caption_inputs,
    checkpoint_entry,
    has_old_int8,
    method_inputs,
    validation_share,
)
from ..engine.stage import Stage, Work
from ..evaluation.previews import record_id
from ..evaluation.samples import samples_cache
from ..lineage import INHERITED, PICTURES, Lineages
from ..training import Training
from .bucket import geometry_inputs
from .text import notes_on_cut_captions

VERSION = 1
# These decide where phases end. Each checkpoint is keyed on as much of that as lies behind it.
_LENGTHS = ("steps", "epochs", "cycles", "train_text_encoder_cycles")
_HOW = ("executor", "fuse", "compile", "device", "memory_gib", "gradient_checkpointing")
_WATCHING = ("sample_every", "tensorboard", "report_to")
_SAVING = ("save_every", "save_every_epochs", "keep_checkpoints")


def _rounded(number: float) -> float:
    return round(number, 2) if number >= 1 else float(f"{number:.2g}")


class TrainStage(Stage):
    name = task = "train"
    activity = "other"
    reads = ("scan", "bucket", "latents", "text")
    _resumed: resuming.Resumed | None

    def prepare(self) -> None:
        super().prepare()
        self._data, self._resumed = self._data_digest(), None
        if step := self.recipe.train.resume_from:
            self._spelled = self._kept_quantiles = False
            self._resumed = resuming.find_resumed(self.context, step, self._own_inputs())
        # Release 0.1 keyed settings as they were spelled, and took a flow's range for one of quantiles.
        # Its work counts if there is none under today's key.
        may_keep_quantiles = self._cuts_flow and not self.context.min_generation
        keyings = {
            self._keyed(*how): how for how in [(True, may_keep_quantiles), (True, False), (False, False)]
        }
        known = list(keyings.values())[::-1] if len(keyings) > 1 else []
        stored = (how for how in known if self._has_result(self._keyed(*how)))
        begun = (how for how in known if not how[1] and self._keyed(*how) and self.store.results(self._kind))
        self._keyed(*next(itertools.chain(stored, begun), (False, False)))
        self._refuse_forgotten()

    def _keyed(self, spelled: bool, quantiles: bool) -> str:
        """Switch to one way of keying, and return the key."""
        self._spelled, self._kept_quantiles = spelled, quantiles
        self._origin = self._find_origin()
        return key_of([self.name, self.inputs()])

    def _has_result(self, key: str) -> bool:
        return bool((result := self.store.latest(self.name, key)) and not self.store.damage(result))

    def _refuse_forgotten(self) -> None:
        lineages, model = Lineages(self.store), self.context.model
        # Not the other components, which a fine-tune's files may hold just as the base model's do.
        parts = [
            model.training_adapter,
            lineages.has_whole_models() and model.components[model.family.denoiser],
        ]
        locations = {file for part in parts if part for file in part.files}
        self._starting_files = sorted(str(self.store.digests.of_file(*Folder.of_file(f))) for f in locations)
        inputs = {"method": method_inputs(self.context)}
        for history, version in lineages.parents(inputs, self._starting_files):
            if version.get("saw_forgotten"):
                parent = f"version {version['version']}" if version["version"] else "a side copy"
                setting = "method" if (history, version) in lineages.parents(inputs) else "model"
                raise UserError(
                    f"{setting}: it starts from a file of {parent} of "
                    f"{history}, which has seen a forgotten image. Start from another file."
                )
        inherited = self._resumed.inherited if self._resumed else None
        columns = [inherited[name] for name in (*PICTURES, "references")] if inherited else []
        pictures = [digest for column in columns for cell in column.to_pylist() for digest in cell.split()]
        self.context.session.journal.note_read([*self._starting_files, *pictures])

    def changes_since(self, result: Result) -> list[str]:
        """Not the starting weights: another version may have been published since."""
        self.prepare()
        start = {"starting weights": None, resuming.START: None}
        return changes(result.inputs | start, self.inputs() | start)

    def _data_digest(self) -> str:
        """Without the images that no bucket takes, so that removing one of those trains nothing again."""
        context = self.context
        if context.has("bucket") and not context.result("bucket").info["problems"]:
            return context.summary["pairs"]
        problems = context.table("bucket", "problems")
        if not len(unfit := problems.filter(problems["skipped"])["image"]):
            return context.summary["pairs"]
        used = context.items().filter(pc.invert(pc.is_in(context.items()["image"], unfit.combine_chunks())))
        return table_digests(used, self.recipe)["pairs"]

    def _own_inputs(self) -> dict[str, Any]:
        recipe, context = self.recipe, self.context
        adapter, preservation, resumed = (
            context.model.training_adapter,
            recipe.output_preservation,
            self._resumed,
        )
        digests, buckets, share = context.digests, recipe.buckets.keyed(), recipe.validation.share
        captions = (
            recipe.captions.keyed("clip_skip") if self._spelled else caption_inputs(context, "clip_skip")
        )
        if not self._spelled:
            pixels = Buckets(
                interpolation=recipe.buckets.interpolation,
                flip=recipe.buckets.flip,
                background=recipe.buckets.background.lower(),
            )
            buckets, share = geometry_inputs(context) | pixels.keyed(), validation_share(context)
        elif any(dataset.crops for dataset in recipe.datasets):
            buckets = geometry_inputs(context) | buckets
        if recipe.captions.varies and not recipe.caches_text:
            captions["variants"] = "endless"
        return {
            "versions": [VERSION, images.VERSION, cache_entries.LATENTS_VERSION, cache_entries.TEXT_VERSION],
            "data": self._data,
            "buckets": {**buckets, "version": BUCKETS_VERSION, "images": None},
            "captions": captions,
            "cache precision": recipe.cache.precision,
            "validation share": share,
            "prior weight": recipe.prior and recipe.prior.weight,
            "model": model_inputs(recipe, context.model, digests),
            "method": method_inputs(context),
            "train": {
                **recipe.train.keyed(*_LENGTHS, *_HOW, *_WATCHING, *_SAVING, "float8", "quantize"),
                **recipe.train.keyed_quantization,
                "batch_size": recipe.global_batch_size,
            },
            "seed": recipe.seed,
            **({"output preservation": preservation.keyed()} if preservation else {}),
            **({resuming.START: resumed.weights, "resumed optimizer": resumed.optimizer} if resumed else {}),
            **({"training adapter": component_digest(adapter, self.store.digests)} if adapter else {}),
            **(
                {"timestep_range counts": "timesteps"} if self._cuts_flow and not self._kept_quantiles else {}
            ),
        }

    @property
    def _cuts_flow(self) -> bool:
        return self.context.model.family.is_flow and self.recipe.train.timestep_range != (0, 1000)

    def corrections(self, result: Result) -> list[str]:
        applies = {
            "train.timestep_range counts timesteps, and not their quantiles": self._kept_quantiles,
            "int8 keeps the channels beside outliers accurate": has_old_int8(self.recipe, result),
        }
        return [correction for correction, is_so in applies.items() if is_so]

    def _lengths(self) -> dict[str, Any]:
        lengths = {
            name: value for name, value in self.recipe.train.keyed().items() if name in _LENGTHS + _SAVING
        }
        lengths["embedding_steps"] = self.recipe.method.embedding_steps
        return {
            "lengths": lengths,
            "check": {**self.recipe.check.keyed("gate"), **self.recipe.validation.keyed("share")},
        }

    def _find_origin(self) -> dict[str, Any]:
        """The checkpoint to start from. A promoted model that this same job made is not built on again,
        or every night would train, changed or not.
        """
        job = key_of([self._own_inputs(), self._lengths()])
        current = self.context.session.promoted() if self.recipe.train.start_from == "promoted" else None
        if current and current.get("saw_forgotten"):
            self.context.note(
                f"Version {current['version']} has seen a forgotten image, so this starts from the base."
            )
        if not current or current.get("saw_forgotten"):
            return {"job": job, "start": None}
        latest = {"weights": current["weights"], "manifest": current["checkpoint"]}
        return {"job": job, "start": current["start"] if current["job"] == job else latest}

    def _trajectory_inputs(self) -> dict[str, Any]:
        start = self._origin["start"]
        return {**self._own_inputs(), **({"starting weights": start["weights"]} if start else {})}

    def inputs(self) -> dict[str, Any]:
        return {**self._trajectory_inputs(), **self._lengths()}

    def lease(self, key: str) -> Lease:
        return Lease(self.store.folder, self._kind)  # runs of different lengths share checkpoints

    @property
    def _kind(self) -> str:
        return f"checkpoint-{key_of(self._trajectory_inputs())}"

    def gc_roots(self) -> list[str]:
        parent = self._resumed and self._resumed.checkpoint
        checkpoints = [f"results/{kind}" for kind in (self._kind, *([parent.kind] if parent else []))]
        return [*checkpoints, "packs/prompts", samples_cache(self.context.for_samples()).prefix]

    def _checkpoint_manager(self) -> CheckpointManager:
        return CheckpointManager(
            self.store, self._kind, self.recipe, self.context.dataset(), self.context.min_generation
        )

    def keyless_details(self) -> dict[str, Any]:
        """The length and the size of the run, which need no key."""
        dataset, train = self.context.dataset(), self.recipe.train
        steps, items = dataset.steps * train.cycles, dataset.column("item")
        epochs = steps * train.accumulation / dataset.epoch.batches
        return {
            "steps": steps,
            "epochs": _rounded(epochs),
            "views_per_image": _rounded(
                epochs * dataset.epoch.samples / len(np.unique(items[dataset.trained]))
            ),
            "held_out": len(np.unique(items[dataset.held_out])),
            "gpus": self.recipe.cluster.size,
            "state_bytes": sizing.state_bytes(self.recipe, self.context.model),
            "checkpoint_bytes": sizing.checkpoint_bytes(self.recipe, self.context.model),
        }

    def _check_steps(self, manager: CheckpointManager, done: int) -> None:
        export, total = self.recipe.export, manager.total
        if isinstance(export.checkpoint, int) and export.checkpoint > total:
            raise UserError(f"export.checkpoint: the run has only {total:,} steps. Lower it.")
        possible = manager.possible_steps(done)
        if export.also != "all" and (lacking := [step for step in export.also if step not in possible]):
            raise UserError(
                f"export.also: no checkpoint of step {lacking[0]} would be kept. "
                "Choose another, or set train.save_every and train.keep_checkpoints."
            )
        if manager.first >= total:
            raise UserError(f"train.resume_from: the run has only {total:,} steps. Raise train.steps.")
        if self._resumed and not self._resumed.checkpoint and done == manager.first:
            raise UserError(f"train.resume_from: step {done} is no longer in the store. Choose another.")

    def estimate(self) -> Work:
        manager, figures = self._checkpoint_manager(), self.keyless_details()
        done = manager.done()
        self._check_steps(manager, done)
        restarts = not (done or self.context.min_generation)
        if restarts and (note := resuming.restart_note(self.context, self.inputs(), manager.total)):
            self.context.note(note)
        remark = f"{manager.total:,} steps"
        if done:
            remark += f", resuming from {done:,}"
        elif not self.context.min_generation and any(
            c.info["role"] == "final" for c in self.store.results(manager.kind)
        ):
            schedule = self.recipe.train.schedule
            why = (
                "the phases end elsewhere"
                if schedule == "constant"
                else f"the {schedule} schedule depends on the total"
            )
            if manager.on_course():
                why = "it would check and keep other steps"
            remark += f"; starts over, as {why}"
        saved = min(self.recipe.train.keep_checkpoints, -(-(manager.total - done) // manager.save_every))
        written = saved * figures["checkpoint_bytes"]
        if self.recipe.method.trains_base:  # a new one frees the room of one that it replaces
            more = min(saved, max(1, self.recipe.train.keep_checkpoints - len(manager.checkpoints())))
            check_room(self.context, lambda: more * figures["checkpoint_bytes"], "checkpoints")
        return Work(manager.total - done, done, remark, {**figures, "bytes": written})

    def build(self, draft: Draft) -> Work:
        estimate = self.estimate()
        notes = [] if self.recipe.caches_text else notes_on_cut_captions(self.context)
        if self.recipe.validation.share and not estimate.details["held_out"]:
            notes.append("validation.share holds out none of these images. Raise it, or add images.")
        if (epochs := estimate.details["epochs"]) < 1:
            notes.append(f"These steps show only {epochs:.0%} of the data. Raise train.steps to use it all.")
        for note in notes:
            self.context.note(note)
        started, key = int(time.time()), key_of([self.name, self.inputs()])
        files = CheckpointFiles(self.context, key, self.inputs(), started, self._starting_files)
        answer = Training(self.context, self._checkpoint_manager(), key).run(self.request(), files)
        self.store.digests.reload()  # or it would read the new checkpoints again
        kept = [
            checkpoint
            for checkpoint in self._checkpoint_manager().kept()
            if not self.store.damage(checkpoint)
        ]
        if not kept or kept[-1].info["step"] != answer.steps:
            raise self.store.stale(f"results/{self._kind}")
        parent = self._resumed and self._resumed.checkpoint
        for checkpoint in (*kept, *([parent] if parent and not self.store.damage(parent) else [])):
            draft.uses.update(checkpoint.needs)
            draft.uses[checkpoint.manifest] = digest(self.store.folder.read(checkpoint.manifest))
        if answer.ended_because:
            notes.append(f"Training ended at step {answer.steps:,}, because {answer.ended_because}.")
        draft.info.update(notes=notes, started=started, trajectory=self._kind, origin=self._origin)
        draft.info["starting files"] = self._starting_files
        if self._resumed and self._resumed.inherited:
            (draft.folder / INHERITED).write_bytes(table_bytes(self._resumed.inherited))
        if INT8_MARK in kept[-1].info:
            draft.info[INT8_MARK] = True
        draft.info["checkpoints"] = [checkpoint_entry(checkpoint) for checkpoint in kept]
        details = {**self.keyless_details(), **answer._asdict()}
        return Work(answer.steps - answer.resumed_at, answer.resumed_at, estimate.remark, details)

    def show(self, result: Result) -> None:
        record = self.context.session.journal.record
        record.step = record.steps = result.info["checkpoints"][-1]["step"]

    def request(self) -> TrainRequest:
        start = self._origin["start"]
        request = TrainRequest(self._kind, None, start and start["manifest"], pinned_checkpoints(self.store))
        if (resumed := self._resumed) and resumed.checkpoint:
            request.start = resumed.checkpoint.manifest
            request.keeps_optimizer = resumed.optimizer == self.recipe.train.optimizer
        request.record = record_id(self.context, self._kind)
        return request
