"""How a store on S3 ages: nights of new images and generated captions, then `gc`.

It is compared with the first night, and with a new store.

python benchmarks/aging.py --nights 100
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import _support  # noqa: F401
import servers
from aged_store import age


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nights", type=int, default=100)
    parser.add_argument("--images", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, servers.s3_server(Path(scratch, "s3")) as server:
        os.environ.update(servers.s3_environment(server), XDG_CACHE_HOME=scratch)
        for name, value in age(servers.make_bucket("bench"), "bench", args.nights, args.images).items():
            print(f"{name}: {value:,}")


if __name__ == "__main__":
    main()
