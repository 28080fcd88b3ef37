"""What near-duplicates cost beyond the scan, and what one changed caption in a Parquet file costs.

python benchmarks/scanning.py [--images 100000] [--rows 200000] [--photos FOLDER]
"""

from __future__ import annotations

import argparse
import io
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from safelight.configs import load_recipe
from safelight.data import images
from safelight.data.duplicates import Signature, near_duplicates, signature_of
from safelight.flows.execution import Execution
from safelight.store.tables import table_of
from safelight.tasks.engine.session import Session

COPIES = [(1, "JPEG", 60), (2, "JPEG", 85), (4, "JPEG", 75), (8, "PNG", 0), (3, "WEBP", 50)]


def pictures(count: int, side: int) -> Iterator[Image.Image]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield Image.frombytes("RGB", (6, 6), rng.bytes(108)).resize((side, side), Image.Resampling.BICUBIC)


def saved(image: Image.Image, shrink: int = 1, kind: str = "JPEG", quality: int = 90) -> bytes:
    image.resize((image.width // shrink, image.height // shrink)).save(
        file := io.BytesIO(), kind, quality=quality
    )
    return file.getvalue()


def duplicates(count: int) -> None:
    """At 128², to which the scan shrinks every image before it is hashed. One in a hundred has a copy."""
    signatures, hashing = {}, 0.0
    for index, image in enumerate(pictures(count, 128)):
        began = time.process_time()
        signatures[f"{index}"] = signature_of(image)
        hashing += time.process_time() - began
        if index % 100 == 0:
            signatures[f"{index} copy"] = images.probe(saved(image, 2), 2**30).signature
    began = time.process_time()
    groups = near_duplicates(table_of(Signature, signatures.items()))
    right = sum(group == [group[0], f"{group[0]} copy"] for group in groups)
    print(
        f"{count:,} images: hashing {hashing:.1f} s, grouping {time.process_time() - began:.1f} s; "
        f"{right} of {len(signatures) - count} copies found, {len(groups) - right} false groups"
    )


def photos(folder: Path) -> None:
    files, signatures = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() == ".jpg"], {}
    for path in files:
        image = ImageOps.exif_transpose(Image.open(path))
        for number, data in enumerate([path.read_bytes(), *(saved(image, *copy) for copy in COPIES)]):
            signatures[f"{path}#{number}"] = images.probe(data, 2**30).signature
    groups = near_duplicates(table_of(Signature, signatures.items()))
    found = sum(len(group) - 1 for group in groups if any(name.endswith("#0") for name in group))
    false = sum(len({name.rpartition("#")[0] for name in group}) > 1 for group in groups)
    print(f"{len(files)} photos: {found} of {len(files) * len(COPIES)} copies found, {false} false groups")


def changed_caption(rows: int) -> None:
    cells, captions = list(map(saved, pictures(rows, 24))), [f"picture {row}" for row in range(rows)]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "train.parquet")
        settings = {"model": {"source": "miniature:sdxl"}, "datasets": [{"path": str(file)}]}
        for what in ("the first scan", "one changed caption"):
            pq.write_table(pa.table({"image": cells, "text": captions}), file, row_group_size=1000)
            time.sleep(2)  # a file that was written this instant cannot be vouched for by its times
            calls, probe, began = itertools.count(), images.probe, time.perf_counter()

            def counted(*arguments, calls=calls, probe=probe):
                next(calls)
                return probe(*arguments)

            with mock.patch.object(images, "probe", counted):
                Execution(Session(load_recipe({**settings, "store": f"{scratch}/store"})), "scan").run()
            print(
                f"{rows:,} rows, {what}: {time.perf_counter() - began:.1f} s, {next(calls):,} images decoded"
            )
            captions[rows // 2] = "another"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--photos", type=Path, help="JPEGs that all differ; five copies are made of each")
    args = parser.parse_args()
    if args.photos:
        photos(args.photos)
    if args.images:
        duplicates(args.images)
    if args.rows:
        changed_caption(args.rows)
