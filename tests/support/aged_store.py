"""A store on S3 after many nights of new images and generated captions, and then `gc`."""

from __future__ import annotations

import io
from typing import Any
from unittest import mock

import numpy as np
import s3fs
from fake_worker import AUTOCAPTION
from PIL import Image
from store_histories import execute

from safelight.api.maintenance import collect
from safelight.configs import Recipe, load_recipe
from safelight.flows.planning import plan
from safelight.store.promotions import Promotions
from safelight.store.results import Store
from safelight.tasks.engine.session import Session


def _add_image(system: Any, root: str, slot: int, seed: int) -> None:
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)).save(file, "PNG")
    system.pipe_file(f"{root}/data/{slot}.png", file.getvalue())


def _recipe(root: str, store: str) -> Recipe:
    settings = {
        "model": {"source": "miniature:sd15"},
        "datasets": [{"path": f"s3://{root}/data"}],
        "autocaption": AUTOCAPTION,
        "buckets": {"resolution": 64},
        "train": {"steps": 2},
        "check": {"gate": False},
        "evaluate": {"prompts": ["a star"], "subject_model": "", "prompt_model": ""},
    }
    return load_recipe(
        {**settings, "store": f"s3://{root}/{store}", "export": {"to": f"s3://{root}/{store}-out"}}
    )


def _requests_of_plan(recipe: Recipe) -> int:
    call = s3fs.S3FileSystem._call_s3
    with mock.patch.object(s3fs.S3FileSystem, "_call_s3", autospec=True, side_effect=call) as counted:
        assert {stage.state for stage in plan(Session(recipe, planning=True)).stages} == {"cached"}
    return counted.call_count


def _bytes_but_versions(store: Store, recipe: Recipe) -> int:
    """Without the list of versions, their lineage, and the files and checkpoint of each earlier one."""
    earlier = Promotions(store, recipe.name).versions[:-1]
    theirs = (name.removesuffix(".json") for v in earlier for name in (v["folder"], v["checkpoint"]))
    apart = ("promoted/", "lineage/", *theirs)
    return sum(stat.size for name, stat in store.folder.walk().items() if not name.startswith(apart))


def age(system: Any, root: str, nights: int, images: int) -> dict[str, int]:
    """Each night adds an image and replaces another."""
    recipe, fresh, found = _recipe(root, "store"), _recipe(root, "fresh"), {}
    for slot in range(images):
        _add_image(system, root, slot, slot)
    for night in range(nights):
        _add_image(system, root, images + night, images + night)
        _add_image(system, root, night % images, 10**6 + night)
        execute(recipe)
        found = found or {"requests on the first night": _requests_of_plan(recipe)}
    found["requests before gc"] = _requests_of_plan(recipe)
    collect(Store(recipe.store), 1, 0)
    found["requests after gc"] = _requests_of_plan(recipe)
    execute(fresh)
    sizes = (_bytes_but_versions(Store(each.store), each) for each in (recipe, fresh))
    return found | dict(zip(("bytes after gc", "bytes of a new store"), sizes, strict=True))
