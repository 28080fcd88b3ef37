"""Aspect-ratio buckets: the size that each image trains at, and how it is resized and cropped to it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..configs.data import Buckets, Dataset
from ..configs.errors import UserError
from ..configs.text import composed
from .images import Geometry

Box = tuple[int, int, int, int]
VERSION = 1
MIN_SIDE = 16
_NOTED_ENLARGEMENT = 2


@dataclass(frozen=True)
class Bucketing:
    views: pa.Table
    """An image's digest and a `Geometry`, once for each size that it trains at."""
    problems: pa.Table
    """An image's digest, a message, and whether it is left out."""


def bucket_sizes(settings: Buckets, size: tuple[int, int]) -> list[tuple[int, int]]:
    """The buckets of about the area of `size`, from the tallest to the widest. Their rule is kohya's."""
    if settings.single:
        return [size]
    area, step = size[0] * size[1], settings.step or 64
    side = math.isqrt(area)
    shortest = max(step, math.ceil((settings.min_side or side / 4) / step) * step)
    longest = max(shortest, (settings.max_side or 2 * side) // step * step)
    sizes = {size, (side // step * step,) * 2}
    for width in range(shortest, longest + 1, step):
        height = min(longest, area // width // step * step)
        sizes |= {(width, height), (height, width)}
    allowed = [
        s for s in sizes if shortest <= min(s) and max(s) <= min(longest, settings.max_aspect * min(s))
    ]
    largest = {width / height: (width, height) for width, height in sorted(allowed or [size])}
    return [largest[ratio] for ratio in sorted(largest)]


def _geometry(settings: Buckets, size: tuple[int, int], original: np.ndarray) -> np.ndarray:
    """[images, 6], in the order of `Geometry`. A bucket has a side of zero where none fits."""
    sizes, step = np.array(bucket_sizes(settings, size)), settings.step or 64
    ratios = sizes[:, 0] / sizes[:, 1]
    bucket = sizes[np.searchsorted((ratios[1:] + ratios[:-1]) / 2, original[:, 0] / original[:, 1])]
    scale = (bucket / original).max(axis=1, keepdims=True)
    if not settings.upscale:
        own = original // step * step
        longest = np.minimum(own.min(axis=1, keepdims=True) * settings.max_aspect, sizes.max()) // step * step
        bucket = np.where(scale > 1, np.minimum(own, longest).astype(int) * (not settings.single), bucket)
        scale = np.minimum(scale, 1)
    resized = np.maximum(bucket, np.rint(original * scale).astype(int))
    return np.hstack([resized, (resized - bucket) // 2, bucket])


def own_crops(items: pa.Table, datasets: Sequence[Dataset]) -> dict[str, Box]:
    """The crops that the recipe gives, by their images' digests."""
    crops: dict[str, Box] = {}
    for index, dataset in ((index, dataset) for index, dataset in enumerate(datasets) if dataset.crops):
        own = items.filter(pc.equal(items["dataset"], index))
        rows = {composed(path): row for row, path in enumerate(own["path"].to_pylist())}
        for path, box in dataset.crops.items():
            if (row := rows.get(composed(path).replace("\\", "/"))) is None:
                continue  # the scan has said so
            image, width, height = (
                own[n][row].as_py() for n in ("image", "original_width", "original_height")
            )
            if not (box[0] < box[2] <= width and box[1] < box[3] <= height):
                raise UserError(
                    f"datasets.{index}.crops: {list(box)} is not within {path}, which is {width}×{height}. "
                    "Give [left, top, right, bottom]."
                )
            if crops.setdefault(image, box) != box:
                raise UserError(
                    f"datasets.{index}.crops: an exact copy of {path} has another crop. Keep one."
                )
    return crops


def _of_whole_image(level: np.ndarray, boxes: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """From the geometry of a crop, as if it were an image, to that of the image that it is cut from."""
    scale = level[:, :2] / (boxes[:, 2:] - boxes[:, :2])
    resized = np.rint(whole * scale).astype(int)
    corner = np.minimum(np.rint(boxes[:, :2] * scale).astype(int) + level[:, 2:4], resized - level[:, 4:])
    return np.hstack([resized, corner, level[:, 4:]])


def assign_buckets(items: pa.Table, settings: Buckets, crops: Mapping[str, Box] | None = None) -> Bucketing:
    names = ["image", "original_width", "original_height"]
    distinct = items.select(names).group_by(names).aggregate([]).sort_by("image")
    original = np.stack([distinct[name].to_numpy() for name in names[1:]], axis=1)
    cut = pc.index_in(pa.array(list(crops or {}), pa.string()), distinct["image"]).to_numpy()
    boxes, whole = np.array(list((crops or {}).values()), int).reshape(-1, 4), original[cut]
    original[cut] = boxes[:, 2:] - boxes[:, :2]
    width, height = settings.size
    shape = math.sqrt(width / height) if settings.single else 1
    step = settings.step or 64
    smaller = [
        (max(step, round(side * shape / step) * step), max(step, round(side / shape / step) * step))
        for side in sorted(set(settings.progressive), reverse=True)
    ]
    levels = [_geometry(settings, size, original) for size in ((width, height), *smaller)]

    tiny = original.min(axis=1) < MIN_SIDE
    thin = ~tiny & (original.max(axis=1) > 2 * settings.max_aspect * original.min(axis=1))
    usable = ~(tiny | thin)
    views, widths = [], levels[0][:, 0].copy()
    for index, level in enumerate(levels):
        level[cut] = _of_whole_image(level[cut], boxes, whole)
        fresh = usable & (level[:, 4:].min(axis=1) > 0)
        for earlier in levels[:index]:
            fresh &= (level[:, 4:] != earlier[:, 4:]).any(axis=1)
        columns = dict(zip(Geometry._fields, level[fresh].T.astype(np.int32), strict=True))
        views.append(pa.table({"image": distinct["image"].filter(pa.array(fresh)), **columns}))
    unfit = usable & np.all([level[:, 4:].min(axis=1) == 0 for level in levels], axis=0)
    enlarged = usable & ~unfit & (widths > _NOTED_ENLARGEMENT * original[:, 0])

    rules = (
        (tiny, True, f"has a side under {MIN_SIDE} pixels"),
        (thin, True, "would lose over half to cropping; crop it, or raise buckets.max_aspect"),
        (unfit, True, "is smaller than any bucket, and buckets.upscale is off"),
        (enlarged, False, "is enlarged to more than twice its size; buckets.upscale = false prevents that"),
    )
    problems = [
        pa.table(
            {
                "image": distinct["image"].filter(pa.array(rows)),
                "message": pa.array([f"({w}×{h}) {text}" for w, h in original[rows].tolist()], pa.string()),
                "skipped": np.full(rows.sum(), skipped),
            }
        )
        for rows, skipped, text in rules
    ]
    return Bucketing(pa.concat_tables(views), pa.concat_tables(problems))
