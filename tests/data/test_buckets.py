from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from safelight.configs.data import Buckets
from safelight.data.buckets import assign_buckets, bucket_sizes
from safelight.data.sampler import BatchSampler


def views(sizes, **settings):
    widths, heights = zip(*sizes, strict=True)
    items = pa.table(
        {"image": [str(n) for n in range(len(sizes))], "original_width": widths, "original_height": heights}
    )
    return assign_buckets(items, Buckets(**{"resolution": 1024, "step": 64, **settings})).views.to_pylist()


def buckets(sizes, **settings):
    return [(view["width"], view["height"]) for view in views(sizes, **settings)]


def test_usual_photos_get_sdxls_usual_buckets():
    assert buckets([(4000, 3000), (2000, 3000), (1920, 1080), (900, 900)]) == [
        (1152, 896),
        (832, 1216),
        (1344, 768),
        (1024, 1024),
    ]


def test_limits():
    sizes = bucket_sizes(
        Buckets(resolution=1024, step=64, min_side=700, max_side=1400, max_aspect=1.6), (1024, 1024)
    )
    assert len(sizes) > 5
    assert all(min(size) >= 700 and max(size) <= 1400 and max(size) / min(size) <= 1.6 for size in sizes)


def test_no_upscale_single_and_progressive():
    assert buckets([(700, 500), (4000, 3000)], upscale=False) == [(640, 448), (1152, 896)]
    assert buckets([(700, 500), (500, 900)], single=True, resolution=(896, 1152)) == [(896, 1152)] * 2
    assert buckets([(2000, 2000)], progressive=(512, 768)) == [(1024, 1024), (768, 768), (512, 512)]
    assert buckets([(520, 520)], progressive=(512, 768), upscale=False) == [(512, 512)]


@pytest.mark.parametrize("seed", range(10))
def test_every_crop_lies_inside_its_undistorted_image(seed):
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(0, 8.5, (300, 2))).astype(int).tolist()
    settings = {
        "step": int(rng.choice([8, 32, 64])),
        "upscale": bool(seed % 2),
        "max_aspect": rng.uniform(1, 6),
    }
    found = views(sizes, **settings, progressive=(256,))
    assert found
    for view in found:
        width, height = sizes[int(view["image"])]
        assert view["width"] > 0 and view["height"] > 0
        assert view["width"] % settings["step"] == view["height"] % settings["step"] == 0
        assert 0 <= view["left"] <= view["resized_width"] - view["width"]
        assert 0 <= view["top"] <= view["resized_height"] - view["height"]
        assert view["resized_width"] / view["resized_height"] == pytest.approx(width / height, rel=0.03)
        assert settings["upscale"] or view["resized_width"] <= width


@pytest.mark.parametrize(("shapes", "size", "fullest"), [([0] * 5 + [1, 2], 4, 4), ([0] * 3, 8, 3)])
def test_every_image_is_trained_each_epoch(shapes, size, fullest):
    rows, repeats = np.arange(len(shapes)), np.ones(len(shapes), int)
    order = BatchSampler(rows, rows.astype(np.uint64), np.array(shapes), repeats, size, 0)
    assert order.size == fullest
    for epoch in range(3):
        batches = [order[epoch * order.batches + index] for index in range(order.batches)]
        assert sorted(visit.row for batch in batches for visit in batch) == rows.tolist()
        assert all(len({shapes[visit.row] for visit in batch}) == 1 for batch in batches)


def test_repeats_and_epochs_get_noise_of_their_own():
    order = BatchSampler(
        np.arange(3), np.array([5, 5, 9], np.uint64), np.zeros(3, int), np.array([2, 1, 4]), 2, 0
    )
    visits = [visit for index in range(2 * order.batches) for visit in order[index]]
    assert Counter(visit.row for visit in visits) == {0: 4, 1: 2, 2: 8}
    assert len({visit.seed for visit in visits}) == 14


@pytest.mark.slow
def test_the_validation_split_stays_put_as_the_dataset_grows(project):
    def held_out():
        items = project.inspect(validation={"share": 0.3})["items"]
        return {item["path"] for item in items if item["split"] == "validation"}

    project.add_images(20)
    before = held_out()
    project.add_images(60)
    assert 0 < len(before) < 15
    assert {name for name in held_out() if int(name[:2]) < 20} == before
    project.run("train", validation={"share": 0.3, "repeats": 1})
    assert project.metrics("validation_loss")[-1] > 0
    dataset = project.context().dataset
    trained = {visit.row for index in range(dataset.order.batches) for visit in dataset.order[index]}
    assert len(trained) == 60 - len(held_out())
    assert not held_out() & {example.item.path for example in dataset.take(list(trained))}
