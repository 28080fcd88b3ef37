"""Requests and bytes for each image on S3, for a first run, an unchanged one, and one after 1% have changed.

python benchmarks/object_storage.py [--images 10000]
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import _support  # noqa: F401
import s3fs
import servers
from scale import RECIPE, write_images

from safelight.configs import load_recipe
from safelight.flows.execution import Execution
from safelight.store.folder import Folder
from safelight.tasks.engine.session import Session
from safelight.trainer.context import WorkerContext
from safelight.trainer.worker.handlers import HANDLERS


class Here:
    """Encodes in this process, so that its requests are counted too."""

    def call(self, request: Any, job: Any, listener: Any) -> None:
        HANDLERS[type(request)](WorkerContext(job), request)

    def close(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=10_000)
    count = parser.parse_args().images
    requests, downloaded, call = Counter[str](), set(), s3fs.S3FileSystem._call_s3

    async def counted(self: Any, method: str, *args: Any, **options: Any) -> Any:
        key = options.get("Key") or options.get("Prefix") or ""
        requests[f"{key.partition('/')[0]} {method}"] += 1
        downloaded.update([key] if method == "get_object" and key.startswith("data/") else [])
        return await call(self, method, *args, **options)

    with tempfile.TemporaryDirectory() as scratch, servers.s3_server(Path(scratch, "s3")) as server:
        os.environ.update(servers.s3_environment(server))
        system = servers.make_bucket("bench")
        write_images(Path(scratch), range(count))
        paths = Path(scratch, "data").rglob("*.*")
        files = {f"bench/{path.relative_to(scratch)}": path.read_bytes() for path in paths}
        system.pipe({**files, "bench/recipe.toml": RECIPE.encode()}, batch_size=16)
        s3fs.S3FileSystem._call_s3 = counted
        store, packs = Folder("s3://bench/store"), {}
        for label in ("first run", "unchanged", "1% changed"):
            if label == "1% changed":
                changed = sorted(name for name in files if name.endswith("png"))[::100]
                system.pipe({name: files[name] + b"\0" for name in changed})
            requests.clear()
            downloaded.clear()
            session = Session(load_recipe("s3://bench/recipe.toml", ["store=store"]))
            session.worker = Here()
            encoded = next(s for s in Execution(session, "latents").run().stages if s.name == "latents")
            print(
                f"{label}: {len(downloaded):,} objects of the dataset downloaded, "
                f"{encoded.computed:,} encoded; {dict(requests)}"
            )
            before, packs = packs, store.walk("packs")
            sizes = Counter[str]()
            for name, stat in store.walk().items():
                is_index = name.startswith("packs") and name.endswith("arrow")
                sizes["indexes" if is_index else name.partition("/")[0]] += stat.size
            rewritten = sum(packs.get(name) != stat for name, stat in before.items())
            each = {name: size // count for name, size in sizes.items()}
            print(f"  old packs rewritten: {rewritten}; bytes for each image: {each}", flush=True)


if __name__ == "__main__":
    main()
