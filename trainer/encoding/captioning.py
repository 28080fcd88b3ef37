"""Writing captions with a vision-language model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers
from PIL import Image, ImageOps

from ...configs.errors import UserError
from ...data.autocaption import NoCaption, as_entry, caption_in
from ...data.scan import sources_of
from ...store.packs import ItemCache
from ..context import WorkerContext
from ..device import Runtime, free_memory, is_out_of_memory
from ..loaded import SCORER
from ..protocol.requests import CaptionImages


class Answer(NamedTuple):
    text: str
    is_cut: bool


class _Overflow(Exception):
    pass


def _refuse_overflow(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if scores.isnan().any() or scores.isposinf().any():
        raise _Overflow
    return scores


class Captioner:
    def __init__(self, context: WorkerContext, folder: str) -> None:
        assert context.recipe.autocaption
        self._settings, runtime = context.recipe.autocaption, Runtime.of(context.recipe, context.model)
        # On a GPU without bfloat16 the encoders take float32, which would double a model of this size.
        may_halve = runtime.device.type != "cpu" and context.recipe.cache.precision == "auto"
        dtype = torch.float16 if may_halve and runtime.cache_dtype == torch.float32 else runtime.cache_dtype
        self._note = context.note
        options = {"local_files_only": True, "trust_remote_code": False}
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(folder, **options)
            question = [{"type": "image"}, {"type": "text", "text": self._settings.prompt}]
            self._prompt = self._processor.apply_chat_template(
                [{"role": "user", "content": question}], add_generation_prompt=True
            )
            model = transformers.AutoModelForImageTextToText.from_pretrained(
                folder, use_safetensors=True, dtype=dtype, **options
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"autocaption.model: {self._settings.local_model} cannot be used ({cause}). "
                "Choose a vision-language model with a chat template, or serve this one as an endpoint."
            ) from None
        self._model, self._max_batch_size = model.eval().to(runtime.device), self._settings.batch_size
        self._processor.tokenizer.padding_side = "left"
        # SmolVLM would enlarge each image and read it as 17 tiles, which a sentence about it does not need.
        # Without tiles it would squeeze the image into a square, so that gets margins instead.
        self._wants_squares = getattr(self._processor.image_processor, "do_image_splitting", False)
        if self._wants_squares:
            self._processor.image_processor.do_image_splitting = False

    @torch.no_grad()
    def _generate(self, images: Sequence[Image.Image]) -> list[Answer]:
        if self._wants_squares:
            images = [ImageOps.pad(image, (max(image.size),) * 2, color="gray") for image in images]
        inputs = self._processor(
            text=[self._prompt] * len(images),
            images=[[image] for image in images],
            padding=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        ids = self._model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=self._settings.max_new_tokens,
            logits_processor=transformers.LogitsProcessorList([_refuse_overflow]),
        )
        answers, special = ids[:, inputs["input_ids"].shape[1] :], self._processor.tokenizer.all_special_ids
        return [
            Answer(self._processor.decode(row, skip_special_tokens=True), is_cut=row[-1] not in special)
            for row in answers.tolist()
        ]

    def answers(self, images: Sequence[Image.Image]) -> list[Answer]:
        """In smaller batches from then on, if one does not fit."""
        found: list[Answer] = []
        while len(found) < len(images):
            try:
                found += self._generate(images[len(found) :][: self._max_batch_size])
            except _Overflow:
                if self._model.dtype == torch.float32:
                    raise UserError(
                        f"autocaption.model: {self._settings.local_model} gives values that are not finite. "
                        "Choose another."
                    ) from None
                self._note("The captioning model overflows in half precision, so it runs in float32.")
                self._model.float()
            except RuntimeError as error:
                if self._max_batch_size == 1 or not is_out_of_memory(error):
                    raise
                self._max_batch_size //= 2
                free_memory()
        return found


def caption_images(context: WorkerContext, request: CaptionImages) -> list[str]:
    """Returns a line for each image that got no caption."""
    assert context.recipe.autocaption
    load, sources = functools.partial(Captioner, context, request.folder), sources_of(context.recipe, None)
    captioner = context.loaded.get(f"{SCORER} autocaption", request.namespace, load)
    cache, keys = ItemCache(context.store, "captions", request.namespace), list(request.entries)
    size, failures = context.recipe.autocaption.batch_size, []
    context.progress(0, len(keys))
    with cache.writer(size) as writer:
        for start in range(0, len(keys), size):
            batch = {key: request.entries[key] for key in keys[start : start + size]}
            answers = captioner.answers([entry.picture(sources) for entry in batch.values()])
            for (key, entry), (text, is_cut) in zip(batch.items(), answers, strict=True):
                try:
                    writer.add(key, as_entry(caption_in(text, is_cut=is_cut)), entry.image)
                except NoCaption as why:
                    failures.append(f"{entry.path}: the model {why}")
            context.progress(start + len(batch), len(keys))
            context.end_if_stopped()
    return failures
