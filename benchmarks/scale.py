"""How scan, bucket, plan and batch order grow with the dataset. POSIX only.

    python benchmarks/scale.py [--images 10000 100000] [--rows 1000000] [--encode] [--ray]

Each measurement is a process of its own, so that its peak memory is its own too.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

RECIPE = """
model.source = "miniature:sdxl"
datasets = [{ path = "data" }]
buckets = { resolution = 32, step = 8 }
train = { steps = 2, batch_size = 4 }
evaluate.prompts = []
cache.latents = false  # as many entries and as large an index, without the time in the VAE
"""
CAPTIONS = 1000  # distinct ones; each takes 25 kB in the cache


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measured(*command: object) -> tuple[str, str]:
    """Its time and peak memory, and its output."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return f"{time.perf_counter() - began:6.2f} s {megabytes(usage):6.0f} MB", output.strip()


def write_images(folder: Path, numbers: range) -> None:
    from PIL import Image

    rng = random.Random(numbers.start)
    for index in numbers:
        path = folder / f"data/{index // 1000:03d}/{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        size = rng.randint(24, 48), rng.randint(24, 48)
        Image.frombytes("RGB", (2, 2), rng.randbytes(12)).resize(size, Image.Resampling.NEAREST).save(path)
        path.with_suffix(".txt").write_text(f"a picture, number {index % CAPTIONS}")
    time.sleep(2)  # a file that was written this instant cannot be vouched for by its times


def stages(recipe: str, until: str) -> None:
    from safelight.configs import load_recipe
    from safelight.flows.execution import Execution
    from safelight.tasks.engine.session import Session

    began = time.perf_counter()
    if (loaded := load_recipe(recipe)).cluster.ray:
        from safelight.flows import finetune

        outcome = finetune(loaded, until)
    else:
        outcome = Execution(Session(loaded), until).run()
    seconds, own = time.perf_counter() - began, megabytes(resource.getrusage(resource.RUSAGE_SELF))
    ran = [stage for stage in outcome.stages if stage.state == "ran"]
    each = ", ".join(f"{stage.name} {stage.seconds:.1f} s ({stage.computed:,} new)" for stage in ran)
    print(f"{seconds:6.1f} s {own:6.0f} MB  {each}")
    if peak := outcome.stages[4].details.get("peak_memory", {}).get("host"):
        print(f"{'':28} the trainer's peak: {peak / 2**20:.0f} MB")


@contextlib.contextmanager
def cluster(home: Path) -> Iterator[str]:
    """Two nodes, a Prefect server and an S3 server. Yields the settings that use them, but for the store."""
    import _support  # noqa: F401
    import servers
    from ray_nodes import RayCluster, ray_environment

    with servers.s3_server(home / "s3") as s3, servers.prefect_server(home / "prefect") as prefect:
        os.environ.update(servers.s3_environment(s3) | ray_environment(home), PREFECT_API_URL=prefect.url)
        os.environ["PREFECT_LOGGING_LEVEL"] = "ERROR"
        servers.make_bucket("scale")
        with contextlib.closing(RayCluster()) as ray:
            ray.add_node()
            ray.add_node()
            yield f'cluster = {{ launcher = "ray", ray = "{ray.address}", nodes = 2, sharding = "fsdp" }}\n'


def measure(count: int, folder: Path, settings: str, until: str) -> None:
    write_images(folder, range(count))
    (recipe := folder / "recipe.toml").write_text(RECIPE + settings)
    print(f"{count:>9,} {'run until ' + until:18}", measured(__file__, "--stages", recipe, until)[1])
    print(f"{count:>9,} {'plan':18}", plan_line(recipe), flush=True)
    write_images(folder, range(count, count + count // 100))
    print(f"{count:>9,} {'with 1% more':18}", measured(__file__, "--stages", recipe, until)[1], flush=True)


def count_opened_in_plan(recipe: str) -> None:
    opened = []
    data = str(Path(recipe).with_name("data"))
    sys.addaudithook(
        lambda event, args: event == "open" and str(args[0]).startswith(data) and opened.append(args[0])
    )
    from safelight.cli.__main__ import main as command

    sys.argv = ["safelight", "plan", recipe, "--json"]
    with contextlib.suppress(SystemExit):
        command()
    print(len(opened))


def order(rows: int) -> None:
    import numpy as np
    import pyarrow as pa

    from safelight.configs import load_recipe
    from safelight.data.buckets import assign_buckets
    from safelight.data.dataset import BucketedDataset
    from safelight.data.items import Item
    from safelight.store.tables import table_of

    def item(number: int, width: int, height: int) -> Item:
        path, caption = f"photos/{number}.jpg", f"{'word ' * 30}{number}"
        absent = "", "", 1  # as a control, and as a mask
        picture = rng.bytes(16).hex(), path, width, height
        return Item(0, path, *picture, caption, "", *absent, *absent, 1, False)

    rng, parts = np.random.default_rng(0), []
    for start in range(0, rows, 10_000):
        sizes = enumerate(rng.integers(500, 4000, (min(10_000, rows - start), 2)).tolist(), start)
        items = [item(number, *size) for number, size in sizes]
        parts.append(table_of(Item, items))
    settings = {"buckets": {"resolution": 1024, "step": 64}, "train": {"batch_size": 4}}
    recipe = load_recipe({"model": {"source": "a/b"}, "datasets": [{"path": "x"}], **settings})
    table, began = pa.concat_tables(parts), time.perf_counter()
    views = assign_buckets(table, recipe.buckets).views
    bucketed, dataset = time.perf_counter(), BucketedDataset(recipe, table, views)
    dataset.take([visit.row for visit in dataset.order[0]])
    print(f"bucket {bucketed - began:.2f} s, order {time.perf_counter() - bucketed:.2f} s")


def plan_line(recipe: Path) -> str:
    cost, output = measured(__file__, "--plan", recipe)
    answer, _, opened = output.rpartition("\n")
    pending = sum(stage["state"] == "pending" for stage in json.loads(answer)["stages"])
    return f"{cost}  {pending} stages pending, {opened} dataset files opened"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--encode", action="store_true", help="also fill the caches, and train two steps")
    parser.add_argument("--ray", action="store_true", help="on two nodes of Ray, with the store on S3")
    for name, count in (("--stages", 2), ("--plan", None), ("--order", None)):
        parser.add_argument(name, nargs=count, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stages:
        return stages(*args.stages)
    if args.plan:
        return count_opened_in_plan(args.plan)
    if args.order:
        return order(int(args.order))
    print(f"{'--help':28}", measured("-m", "safelight.cli", "--help")[0])
    if args.rows:
        print(f"{args.rows:>9,} {'manifest rows':18}", *measured(__file__, "--order", args.rows))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        on_ray = stack.enter_context(cluster(Path(scratch))) if args.ray else ""
        for count in args.images:
            settings = on_ray and f'{on_ray}store = "s3://scale/{count}"'
            measure(count, Path(scratch, str(count)), settings, "train" if args.encode else "bucket")
    return None


if __name__ == "__main__":
    main()
