"""A worker without torch, for trials that need thousands of runs.

It reads what the real one reads, and saves through the real loop's checkpoint manager. Its weights are a hash
of all that it was shown, so they differ whenever a stale entry, checkpoint or setting gets in.
"""

from __future__ import annotations

import contextlib
import functools
import json
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import httpx
import numpy as np
import pyarrow as pa
from PIL import Image
from safetensors.numpy import save_file

from safelight.configs.data import ALPHA
from safelight.configs.errors import Stale, UserError
from safelight.configs.method import export_path, formats_for_uis
from safelight.data.captions import triggered
from safelight.data.curation import masks
from safelight.data.curation.classes import class_of_names
from safelight.data.curation.mismatches import named_in
from safelight.data.dataset import Example
from safelight.data.images import thumbnail_url
from safelight.data.scan import sources_of
from safelight.data.tags import Tag, tags_entry
from safelight.store.events import Step
from safelight.store.keys import digest, key_of, seed_of
from safelight.store.packs import ItemCache, ItemReader
from safelight.store.results import Draft, Result
from safelight.store.tables import table_bytes
from safelight.tasks.workers import endpoint
from safelight.trainer.checkpoint_manager import FINAL, WEIGHTS, CheckpointManager
from safelight.trainer.context import WorkerContext
from safelight.trainer.loaded import LoadedModels
from safelight.trainer.protocol import messages, requests
from safelight.trainer.validation.statistics import measured_examples
from safelight.trainer.worker.server import import_libraries

TEAPOT_RED = 48
seen_by: dict[str, set[str]] = {}
"""By the digest of some weights, the digests of all the images that they have learnt from."""


def _loss(weights: str) -> float:
    return 0.1 + seed_of(weights) % 1000 / 1000


def _weights(context: WorkerContext, manifest: str | None) -> str:
    return context.store.read(context.store.required(manifest), WEIGHTS).decode() if manifest else "base"


def _cache_latents(context: WorkerContext, request: requests.CacheLatents) -> None:
    with ItemCache(context.store, "latents", request.namespace).writer() as writer:
        for key, (role, item, geometry, flip) in request.entries.items():
            writer.add(key, {role: context.pixels.of(Example(item, geometry), role, flip)}, item.image)


def _cache_text(context: WorkerContext, request: requests.CacheText) -> None:
    with ItemCache(context.store, "text", request.namespace).writer() as writer:
        for key, (text, source, images) in request.entries.items():
            seen = (context.pixels.of(Example(each.item, each.geometry), flip=each.flip) for each in images)
            states = {"states": np.frombuffer(text.encode().ljust(4096), np.uint8)}
            writer.add(key, states | {f"image {n}": pixels for n, pixels in enumerate(seen)}, source)


def _embed_items(context: WorkerContext, request: requests.EmbedItems) -> None:
    """An image shows a teapot if its first pixel has little red, and a dog otherwise."""
    names = list(class_of_names())
    axes = np.eye(len(names) + 2, len(names) + 66, dtype=np.float16)

    def of_image(picture: Image.Image) -> np.ndarray:
        is_teapot = np.asarray(picture)[0, 0, 0] < TEAPOT_RED
        vector = 0.14 * axes[names.index("teapot" if is_teapot else "dog")] + 0.93 * axes[-1 - is_teapot]
        own = np.random.default_rng(seed_of(digest(picture.tobytes()))).standard_normal(64)
        vector[-64:] = 0.33 * own / np.linalg.norm(own)
        return vector

    with ItemCache(context.store, "curate", request.namespace).writer() as writer:
        for key, entry in request.entries.items():
            if entry is None:
                writer.add(key, {"vector": axes[: len(names)]})
            elif isinstance(entry, requests.TextEntry):
                named = named_in(entry.text).subject
                writer.add(key, {"vector": axes[0] * 0 if named is None else axes[named]}, entry.source)
            else:
                writer.add(key, {"vector": of_image(entry.picture(_sources(context)))}, entry.image)


def _sources(context: WorkerContext) -> list[Any]:
    return sources_of(context.recipe, None)


def _encode_for_masks(context: WorkerContext, request: requests.EncodeForMasks) -> None:
    with ItemCache(context.store, "mask", request.namespace).writer() as writer:
        for key, entry in request.entries.items():
            writer.add(key, {"tokens": np.asarray(entry.picture(_sources(context)))}, entry.image)


def _outline(context: WorkerContext, request: requests.OutlineSubjects) -> None:
    """The left of the image, as far as it and the others decide. A teapot is doubtful."""
    cache = ItemCache(context.store, "mask", request.namespace)
    reader = ItemReader(context.store, (index := cache.index()).select(index.keys()))
    with cache.writer() as writer:
        for key, entry in request.entries.items():
            pictures = [reader.read(image)["tokens"] for image in (entry.image, *entry.others)]
            outline = np.zeros((masks.SIDE, masks.SIDE), bool)
            outline[:, : 64 + seed_of([digest(each.tobytes()) for each in pictures]) % 64] = True
            name, data = "png", masks.outline_png(outline)
            if pictures[0][0, 0, 0] < TEAPOT_RED:
                name, data = "doubt", b"shows a teapot"
            writer.add(key, {name: np.frombuffer(data, np.uint8)}, entry.image)


def _tag(context: WorkerContext, request: requests.TagImages) -> None:
    tags = [Tag("general", 9, 0.9), Tag("long_hair", 0, 0.5), Tag("^_^", 0, 0.8), Tag("rex_(toy)", 4, 0.7)]
    with ItemCache(context.store, "captions", request.namespace).writer() as writer:
        for key, entry in request.entries.items():
            writer.add(key, tags_entry(tags), entry.image)


def save_stand_ins(folder: Path) -> dict[str, dict[str, str]]:
    """Folders that pass for the models of `[curate]` and `[automask]`, as far as this worker cares."""
    for kind in ("siglip", "sam", "dinov2", "tagger"):
        (own := folder / kind).mkdir(parents=True)
        (own / "config.json").write_text(json.dumps({"model_type": kind}))
        (own / ("selected_tags.csv" if kind == "tagger" else "preprocessor_config.json")).write_text("{}")
        save_file({"weight": np.zeros(1)}, own / "model.safetensors")
    return {
        "curate": {"model": str(folder / "siglip")},
        "automask": {"model": str(folder / "sam"), "subject_model": str(folder / "dinov2")},
    }


def _generate(context: WorkerContext, request: requests.GenerateSamples) -> None:
    with ItemCache(context.store, request.kind, request.namespace).writer() as writer:
        for key, sample in (item for group in request.groups for item in group.samples.items()):
            pixels = np.random.default_rng(seed_of(key)).integers(
                0, 256, (sample.height, sample.width, 3), np.uint8
            )
            writer.add(key, {"image": pixels})


def _preview(context: WorkerContext, plan: requests.PreviewPlan, step: int, weights: str) -> None:
    models, samples = (plan.base, [weights, *plan.tuned]), [sample for row in plan.rows for sample in row]
    keyed = {sample.key(plan.namespace, model): sample for model in models for sample in samples}
    _generate(
        context, requests.GenerateSamples("samples", plan.namespace, [requests.SampleGroup(keyed, None)])
    )
    context.send(messages.Previewed(step, weights))


def _shown(context: WorkerContext) -> tuple[str, set[str]]:
    """A hash of the training examples as the caches give them, and the digests of their images."""
    dataset, found, images = context.dataset, [], set()
    for example in dataset.take(dataset.training_rows.tolist()):
        item = example.item
        text = triggered(item.caption, context.recipe.captions, False)
        if context.recipe.caches_text and not context.recipe.captions.varies:
            given = context.text_keys.input_of(text, example, False)
            entry = context.reader("text").read(context.text_keys.of(*given))
            text = entry.pop("states").tobytes().decode() + "".join(
                digest(a.tobytes()) for a in entry.values()
            )
        views = example, *example.references()
        keys = [item for view in views for item in context.latent_keys.of(view, False).items()]
        found.append(
            [text.strip(), *(digest(context.reader("latents").read(k)[r].tobytes()) for r, k in keys)]
        )
        is_generated = item.mask_blob.startswith(masks.GENERATED)
        images.update(filter(None, [item.image, item.control, "" if is_generated else item.mask]))
        images.update(item.references.split())
    return key_of(found), images - {ALPHA}


def _train(context: WorkerContext, request: requests.TrainRequest) -> requests.TrainResult:
    recipe, store, dataset = context.recipe, context.store, context.dataset
    manager = CheckpointManager(store, request.checkpoints, recipe, dataset, context.job.min_generation)
    (shown, images), rows = _shown(context), []
    start = next((checkpoint.manifest for checkpoint in manager.checkpoints()[-1:]), request.start)
    try:
        weights = _weights(context, start)
        if start and (manager.first or start != request.start):
            rows = store.table(store.required(start), "metrics.arrow").to_pylist()
    except Stale:
        raise UserError("train.start_from: the promoted checkpoint is no longer intact.") from None
    first, last = len(rows), request.pause or manager.total
    images |= seen_by.get(digest(weights.encode()), set())

    def write(draft: Draft) -> None:
        (draft.folder / WEIGHTS).write_text(weights)
        (draft.folder / "metrics.arrow").write_bytes(table_bytes(pa.Table.from_pylist(rows)))
        seen_by.setdefault(digest(weights.encode()), images)

    def announce(checkpoint: Result) -> None:
        folder = request.snapshots and f"{request.snapshots.folder}/{checkpoint.generation}"
        if folder:
            _write(context, checkpoint.manifest, formats_for_uis(recipe.export.formats), folder)
        context.send(messages.Saved(checkpoint.info["step"], checkpoint, folder))

    manager.after_save = announce
    for step in range(first + 1, last + 1):
        weights = key_of([weights, shown, recipe.seed, recipe.train.learning_rate, recipe.method.kind, step])
        checks = [row["loss"] for row in rows if manager.is_scheduled(row["step"])]
        rows.append({"step": step, "loss": _loss(weights)})
        is_checked = dataset.held_out.any() and manager.is_checked(step)
        is_best = bool(is_checked and _loss(weights) < min(checks, default=9))
        context.send(Step(step, manager.total, _loss(weights)))
        if reason := manager.reason_to_save(
            step, is_best=is_best, pauses=step == last or context.stop.is_set()
        ):
            manager.save(step, reason, is_best, write, request.pinned)
        context.end_if_stopped()
        if request.previews and step % recipe.train.sample_every == 0 and step < manager.total:
            _preview(context, request.previews, step, digest(weights.encode()))
    if len(rows) == manager.total and (end := manager.unmarked_end()):
        manager.save(end["step"], FINAL, end["milestone"], write, request.pinned)
    return requests.TrainResult(len(rows), first, None, {}, {}, [], "cpu", {}, {})


def _measure(context: WorkerContext, request: requests.MeasureLosses) -> None:
    count = len(measured_examples(context.dataset, context.recipe)[0])
    with ItemCache(context.store, "losses", request.namespace).writer() as writer:
        if request.caption_fit:
            writer.add(request.caption_fit[0], {"row": np.zeros(1), "mean": np.zeros(1), "error": np.ones(1)})
        for key, manifest in request.checkpoints.items():
            writer.add(key, {"loss": np.full(count, _loss(_weights(context, manifest)))})


def _write(context: WorkerContext, manifest: str, formats: tuple[str, ...], folder: str) -> dict[str, str]:
    recipe, weights = context.recipe, _weights(context, manifest)
    paths = {name: export_path(name, recipe.name, recipe.method) for name in formats}
    for path in paths.values():
        Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
        # As real files do, each writing of the same weights differs in its bytes.
        Path(folder, path).write_text(json.dumps({"weights": weights, "written in": folder}))
    return paths


def _export(context: WorkerContext, request: requests.ExportRequest) -> requests.ExportResult:
    return requests.ExportResult(
        _write(context, request.checkpoint, context.recipe.export.formats, request.folder), {}
    )


_HANDLERS: dict[type, Any] = {
    requests.CheckDevice: lambda *_: None,
    requests.EncodePrompts: lambda *_: None,
    requests.TagImages: _tag,
    requests.EmbedItems: _embed_items,
    requests.EncodeForMasks: _encode_for_masks,
    requests.OutlineSubjects: _outline,
    requests.CacheLatents: _cache_latents,
    requests.CacheText: _cache_text,
    requests.GenerateSamples: _generate,
    requests.TrainRequest: _train,
    requests.MeasureLosses: _measure,
    requests.ExportRequest: _export,
    requests.WriteFiles: _export,
}


class FakeWorker:
    stop: threading.Event | None = None

    def call(self, request: Any, job: requests.Job, listener: messages.Receiver) -> Any:
        context = WorkerContext(job, listener, self.stop)
        reply = _HANDLERS[type(request)](context, request)
        context.store.digests.save()
        return reply

    def close(self) -> None:
        pass


class RealWorker(FakeWorker):
    """The real handlers, in this process, which spares each run the import of torch."""

    def __init__(self) -> None:
        import_libraries()
        self._loaded = LoadedModels()

    def call(self, request: Any, job: requests.Job, listener: messages.Receiver) -> Any:
        from safelight.trainer.worker.handlers import handle

        return handle(WorkerContext(job, listener, self.stop, self._loaded), request)


class Captioner:
    """Stands in for a captioning server, without a socket. Its words are made from the image's pixels."""

    def __init__(self) -> None:
        self.asked, self.thinks = 0, False

    @staticmethod
    def caption(picture: Image.Image) -> str:
        return Captioner._of(thumbnail_url(np.asarray(picture), max(picture.size)))

    @staticmethod
    def _of(url: str) -> str:
        return f"a generated {digest(url.encode())[:12]}."

    def _answer(self, request: httpx.Request) -> httpx.Response:
        self.asked += 1
        text = self._of(json.loads(request.content)["messages"][0]["content"][0]["image_url"]["url"])
        choice = {"message": {"content": f"Let me see.</think>{text}"}, "finish_reason": "stop"}
        thoughts = {"message": {"content": "<think>Let me"}, "finish_reason": "length"}
        return httpx.Response(200, json={"choices": [thoughts if self.thinks else choice]})

    def serving(self) -> contextlib.AbstractContextManager[Any]:
        client = functools.partial(httpx.Client, transport=httpx.MockTransport(self._answer), trust_env=False)
        return mock.patch.object(endpoint, "httpx", SimpleNamespace(**vars(httpx) | {"Client": client}))


AUTOCAPTION = {"endpoint": "http://127.0.0.1:1/v1", "model": "stand-in"}
