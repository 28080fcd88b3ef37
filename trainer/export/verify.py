"""Proof that a stock pipeline which loads an export is the trained model.

Everything is judged against the change that training made. A limit on the whole prediction would pass the
untrained model, which predicts much the same.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...configs.errors import SafelightError, some
from ..context import WorkerContext
from ..device import Runtime, free_memory
from ..encoding.jitter import jittered
from ..executors.rounding import rounding_step
from ..families import family_of
from ..families.base import Batch, Components, Family
from ..loading.collator import Collator
from ..methods import PARTS, Trainable
from .formats.base import Format, Weights

# The share of the change that may be lost, by the coarser of the file's and the model's precision.
_SHARES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_MARGIN = 3  # the rounding is measured once
_LEAST_STEP = 2**-20  # float32 sums in another order differ by several steps
_FLOAT16_FLOOR = 1e-6  # for each value: float16 cannot hold the digits of weights that have barely left zero
_QUANTILE = 0.6

Outputs = dict[str, Tensor]


class ExpectedOutputs(NamedTuple):
    """What one part of the trained model computes. The three outputs have the same names."""

    trained: Outputs
    untrained: Outputs
    rounded: Outputs
    """The trained model's, under another rounding."""
    deltas: Outputs


def cached_input(context: WorkerContext, family: Family) -> Batch:
    """A training image from the cache, partly noised, and its caption if that is cached too."""
    collator = Collator(
        WorkerContext(context.job), family
    )  # its own, so that any encoder that it loads is freed
    (example,) = context.dataset.take(context.dataset.training_rows[:1].tolist())
    batch = collator.batch([collator.plain_sample(example, _QUANTILE, 0)])
    return {name: tensor.to(family.device) for name, tensor in batch.items()}


def _prompts(family: Family, part: str) -> list[str]:
    tokens = family.recipe.method.tokens if part == "embeddings" else ()
    return ["a photo of a thing", *(f"a {token.token}" for token in tokens)]


def _text_outputs(texts: list[Batch]) -> Outputs:
    # Not the pooled state of a prompt with a new token: stock pipelines pool at that token, not at the end.
    return {f"text {index}": text["prompt_embeds"][:, 1:].float().cpu() for index, text in enumerate(texts)}


class ExportCheck:
    def __init__(self, context: WorkerContext, runtime: Runtime, weights: Weights) -> None:
        # Stock pipelines always take the usual layer, so the two are compared there.
        captions = context.recipe.captions.model_copy(update={"clip_skip": None})
        recipe = context.recipe.model_copy(update={"captions": captions})
        self._family = family_of(context.model, recipe, runtime.device)
        self._context, self._runtime, self._weights = context, runtime, weights
        self._batch = cached_input(context, self._family)
        self._step = max(rounding_step(runtime.dtype, runtime.device, recipe.train.quantization), _LEAST_STEP)
        self._references: dict[str, ExpectedOutputs] = {}

    def _predict(self, components: Components, method: Trainable | None, text: Batch) -> Outputs:
        batch = self._batch | text
        if method:
            method.receive(batch)
        with self._runtime.autocast():
            return {"prediction": self._family.prediction(components, batch).float().cpu()}

    def _load_trained(self, method: Trainable, form: Format) -> None:
        for name, weight in method.weights.items():
            weight.copy_(self._weights[name].to(form.dtype))

    def _encode(self, components: Components, part: str) -> list[Batch]:
        tokens = map(self._family.text.encode, _prompts(self._family, part))
        with self._runtime.autocast():
            return [self._family.encode_tokens(components, [each]) for each in tokens]

    @torch.no_grad()
    def prepare(self, form: Format) -> None:
        """Run the untrained and the trained model, one component in memory at a time."""
        if form.part in self._references:
            return
        family, dtype = self._family, self._runtime.dtype
        texts: list[list[Batch]] = [[], [], []]
        deltas: Outputs = {}
        if family.recipe.method.changes_text:
            components = family.load(family.encoders, dtype)
            method = Trainable(family, components, [form.part])
            texts[0] = self._encode(components, form.part)
            self._load_trained(method, form)
            texts[1], deltas = self._encode(components, form.part), PARTS[form.part].layer_deltas(components)
            with jittered(components.values(), self._step):
                texts[2] = self._encode(components, form.part)
            del components, method
            free_memory()
        untrained, trained, rounded = map(_text_outputs, texts)
        before, after, moved = (next(iter(encoded), {}) for encoded in texts)
        components = family.load([family.denoiser], dtype)
        method = Trainable(family, components, [form.part])
        untrained |= self._predict(components, method, before)
        self._load_trained(method, form)
        trained |= self._predict(components, method, after)
        with jittered(components.values(), self._step):
            rounded |= self._predict(components, method, moved)
        deltas |= PARTS[form.part].layer_deltas(components)
        if not all(t.isfinite().all() for t in trained.values()):
            raise SafelightError(
                "The trained model predicts NaN, so nothing was exported. Lower train.learning_rate."
            )
        self._references[form.part] = ExpectedOutputs(trained, untrained, rounded, deltas)

    @torch.no_grad()
    def verify(self, name: str, form: Format, path: Path) -> float:
        """Raise unless the export is the trained model. Returns the relative difference of the prediction."""
        family, reference = self._family, self._references[form.part]
        pipeline = form.open(path, self._runtime.dtype)
        method = form.apply(pipeline, path)
        components = {
            n: found for n in (family.denoiser, *family.encoders) if (found := getattr(pipeline, n))
        }
        texts: list[Batch] = []
        if family.recipe.method.changes_text:
            with self._runtime.autocast():
                texts = [family.stock_conditions(pipeline, prompt) for prompt in _prompts(family, form.part)]
        outputs = _text_outputs(texts) | self._predict(components, method, next(iter(texts), {}))
        share = max(_SHARES[form.dtype], _SHARES[self._runtime.dtype])
        floor = _FLOAT16_FLOOR * (torch.float16 in (form.dtype, self._runtime.dtype))
        wrong = [
            *_wrong_outputs(reference, outputs, share),
            *_wrong_layers(reference.deltas, PARTS[form.part].layer_deltas(components), share, floor),
            *self._wrong_weights(form, pipeline, method),
        ]
        if wrong:
            raise SafelightError(
                f"The {name} export, loaded into a stock pipeline, "
                f"differs from the trained model in {some(wrong, 3)}. Nothing was published. "
                'Try export.precision = "float32", or leave this format out of export.formats.'
            )
        expected = reference.trained["prediction"]
        return float((outputs["prediction"] - expected).norm() / expected.norm())

    def _wrong_weights(self, form: Format, pipeline: Any, method: Trainable | None) -> list[str]:
        """Bit for bit, since a small change can drown in the rounding of a prediction."""
        loaded = method.weights if method else form.loaded_weights(pipeline, self._weights)
        return [
            name
            for name, found in loaded.items()
            if not found.cpu().equal(self._weights[name].to(form.dtype).to(found.dtype))
        ]


def _wrong_outputs(reference: ExpectedOutputs, found: Outputs, share: float) -> list[str]:
    def agrees(name: str, trained: Tensor) -> bool:
        change, rounding = (
            (other[name] - trained).norm() for other in (reference.untrained, reference.rounded)
        )
        allowed = share * change + _MARGIN * rounding
        return found[name].shape == trained.shape and bool((found[name] - trained).norm() <= allowed)

    return [name for name, trained in reference.trained.items() if not agrees(name, trained)]


def _wrong_layers(trained: Outputs, found: Outputs, share: float, floor: float) -> list[str]:
    def agrees(name: str) -> bool:
        if name not in trained:  # a fused layer's other parts, which must do nothing
            return not found[name].any()
        if name not in found or trained[name].shape != found[name].shape:
            return False
        allowed = share * trained[name].norm() + floor * trained[name].numel() ** 0.5
        return bool((found[name] - trained[name]).norm() <= allowed)

    return [name for name in sorted(trained.keys() | found.keys()) if not agrees(name)]
