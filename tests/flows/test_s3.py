"""Against a real S3 server on loopback."""

import json
import os
import threading
import unicodedata
import uuid
from pathlib import Path

import diskcache
import fsspec
import pytest
import servers
from aged_store import age
from project import ask, same

from safelight.configs import UserError
from safelight.data.readers.source import Source
from safelight.models.sources import MINIATURES
from safelight.store import gc, leases
from safelight.store.folder import Folder
from safelight.store.results import Store
from safelight.store.verify import verify

pytestmark = pytest.mark.usefixtures("on_flux")


@pytest.fixture
def remote(filled, s3):
    """A project whose dataset, store and export are all on S3."""
    filled.url = f"s3://tests/{uuid.uuid4().hex}"
    for seed, name in enumerate(["a [1] b.png", unicodedata.normalize("NFD", "café 猫.png")]):
        filled.add_image(name, 50 + seed, name)
    filled.on_disk = dict(filled.settings)
    s3.pipe(
        {
            f"{filled.url}/data/{path.name}": path.read_bytes()
            for path in filled.data.iterdir()
            if "[" not in path.name
        }
    )
    for path in filled.data.glob("a *"):
        s3.pipe_file(f"{filled.url}/data/{path.name}", path.read_bytes())
    filled.set(
        dataset={"path": f"{filled.url}/data"},
        store=f"{filled.url}/store",
        export={"to": f"{filled.url}/out"},
    )
    return filled


@pytest.mark.slow
@pytest.mark.thorough
def test_s3_gives_the_keys_and_weights_of_the_disk(remote, s3):
    s3.put(str(MINIATURES / "sdxl"), f"{remote.url}/sdxl", recursive=True)
    remote.set(model={"source": f"{remote.url}/sdxl"}, train={"steps": 8}, evaluate={"prompts": ["a"]})
    stages = remote.run()
    weights = remote.weights()
    assert s3.cat_file(stages.exports["kohya"])
    assert not remote.run().having("ran")
    s3.rm_file(stages.exports["kohya"])
    assert remote.run().having("ran") == ["export"]
    store = Store(f"{remote.url}/store")
    gc.delete(store, gc.garbage(store, keep=1, grace_seconds=-5))
    assert not verify(store).problems
    assert not remote.run().having("ran")
    remote.settings = remote.on_disk
    local = remote.run(model={"source": "miniature:sdxl"}, train={"steps": 8}, evaluate={"prompts": ["a"]})
    assert [report.key for report in local.values()] == [report.key for report in stages.values()]
    assert same(weights, remote.weights())


def test_only_an_overwritten_object_is_downloaded_and_no_pack_is_rewritten(remote, s3, monkeypatch):
    remote.run("text")
    packs = Folder(f"{remote.url}/store").walk("packs")
    s3.pipe_file(f"{remote.url}/data/01.png", remote.add_image("01.png", 77).read_bytes())
    opened, read = set(), Source.read
    monkeypatch.setattr(Source, "read", lambda self, blob: opened.add(blob.file) or read(self, blob))
    assert remote.run("text").counts("latents") == (1, 5)
    assert opened == {"01.png"}
    assert packs.items() < Folder(f"{remote.url}/store").walk("packs").items()


def test_later_epochs_come_from_the_local_disk_and_a_damaged_copy_is_fetched_again(
    remote, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    remote.run("text")
    first, ranges, read = remote.batches(), [], Folder.read
    monkeypatch.setattr(
        Folder,
        "read",
        lambda self, name, *span: ranges.extend([name] * bool(span)) or read(self, name, *span),
    )
    assert same(first, remote.batches())
    assert ranges == []
    with diskcache.Cache(tmp_path / "cache/safelight/entries") as copies:
        copies[next(iter(copies))] = b"rot"
    assert same(first, remote.batches())
    assert len(ranges) == 1


@pytest.mark.slow
@pytest.mark.thorough
def test_a_store_ages_well(s3):
    found = age(s3, f"tests/{uuid.uuid4().hex}", nights=8, images=20)
    assert found["requests after gc"] <= found["requests on the first night"] < found["requests before gc"]
    assert found["bytes after gc"] < 1.2 * found["bytes of a new store"]


def test_a_backend_without_etags(filled):
    url = f"memory://{uuid.uuid4().hex}"
    memory = fsspec.filesystem("memory")
    memory.put(str(filled.data), f"{url}/data", recursive=True)
    filled.set(dataset={"path": f"{url}/data"}, store=f"{url}/store", export={"to": f"{url}/out"})
    filled.run()
    assert not filled.run().having("ran")
    memory.pipe_file(f"{url}/data/00.png", filled.add_image("00.png", 77).read_bytes())
    assert filled.run("latents").counts("latents") == (1, 3)


def test_a_missing_bucket_is_named(filled, s3):
    with pytest.raises(UserError, match=r"datasets\.0\.path: s3://absent/data does not exist"):
        filled.run(dataset={"path": "s3://absent/data"})


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_one_of_many_gets_a_lease_and_a_silent_holder_loses_it(tmp_path, s3, where, monkeypatch):
    home = Folder(str(tmp_path) if where == "disk" else f"s3://tests/{uuid.uuid4().hex}")
    rivals, won = [leases.Lease(home, "x") for _ in range(6)], []
    threads = [
        threading.Thread(target=lambda lease=lease: lease._take() and won.append(lease)) for lease in rivals
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(won) == 1
    won[0].confirm()
    home.write("leases/x/1", json.dumps({"expires": 0, "host": "elsewhere", "pid": 1}).encode())
    with leases.Lease(home, "x").held(waiting=pytest.fail), pytest.raises(leases.LeaseLost):
        won[0].confirm()


@pytest.mark.slow
@pytest.mark.thorough
def test_credentials_come_from_a_block_and_show_nowhere(remote, s3, served):
    kind = ask(served, "block_types/slug/secret")["id"]
    of_kind = {"block_schemas": {"block_type_id": {"any_": [kind]}}}
    schema = ask(served, "block_schemas/filter", of_kind)[0]["id"]
    # The endpoint stays in the environment, so that nothing can be aimed anywhere else.
    keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    ask(
        served,
        "block_documents/",
        {"name": "nightly", "block_type_id": kind, "block_schema_id": schema, "data": {"value": keys}},
    )
    env = {name: value for name, value in os.environ.items() if name not in keys}
    remote.write(evaluate={"prompts": ["a"]})
    assert "credentials" in remote.cli("plan", "recipe.toml", env=env, status=2).stderr
    remote.write(credentials="secret/nightly", evaluate={"prompts": ["a"]})
    done = remote.cli("run", "recipe.toml", env=env)
    assert remote.json("plan", "recipe.toml", env=env)["stages"][-1]["state"] == "cached"
    written = [s3.cat_file(name) for name in s3.find(remote.url)]
    written += [path.read_bytes() for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*") if path.is_file()]
    recorded = [ask(served, f"{kind}/filter", {}) for kind in ("logs", "artifacts", "flow_runs", "task_runs")]
    assert all(recorded)
    assert servers.SECRET.encode() not in b"".join(
        [*written, f"{recorded}{done.stdout}{done.stderr}".encode()]
    )
