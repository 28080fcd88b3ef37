"""Machines and stores other than a developer's: Windows, proxies, other clouds, credentials from a block."""

import contextlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import types
import urllib.request
import uuid
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import httpx
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from project import ask
from servers import wait_for

from safelight.api.proxy import bypass_proxy_for_loopback
from safelight.configs import UserError, shell
from safelight.store import leases, windows
from safelight.store.folder import Folder, _remote_stat
from safelight.store.results import Store

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def serving(answer):
    """An HTTP server on loopback. `answer` takes a request's path, and gives a status and a JSON body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            status, body = answer(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_POST = do_CONNECT = respond

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def no_proxies(monkeypatch):
    for scheme in ("http", "https", "all", "no"):
        for name in (f"{scheme}_proxy", f"{scheme}_proxy".upper()):
            monkeypatch.setenv(name, "")  # so that what the test sets is undone too
            monkeypatch.delenv(name)


@pytest.fixture
def proxy(no_proxies):
    """One that forwards nothing, and lists what it was asked for."""
    asked = []
    with serving(lambda path: asked.append(path) or (502, {})) as url:
        yield types.SimpleNamespace(url=url, asked=asked)


@pytest.mark.slow
@pytest.mark.parametrize("server", ["own", "configured"])
@pytest.mark.thorough
def test_a_run_works_behind_a_proxy(filled, proxy, request, server):
    url = server == "configured" and request.getfixturevalue("served")
    filled.write(name=(name := uuid.uuid4().hex))
    env = {**os.environ, "http_proxy": proxy.url, "https_proxy": proxy.url}
    assert filled.json("run", "recipe.toml", "--until", "scan", env=env)["status"] == "done"
    assert proxy.asked == []
    if url:  # task runs are made from events, which travel by websocket
        assert wait_for(lambda: ask(url, "task_runs/filter", {"flow_runs": {"name": {"like_": name}}}), 30)


def test_other_hosts_still_go_through_the_proxy(proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("NO_PROXY", "intranet.invalid")
    bypass_proxy_for_loopback("http://127.0.0.2:4200/api")
    bypass_proxy_for_loopback("http://prefect.invalid/api")
    with serving(lambda _: (200, {})) as local:
        assert httpx.get(local).status_code == 200
    assert httpx.get("http://prefect.invalid/").status_code == 502
    assert proxy.asked == ["http://prefect.invalid/"]
    assert all(map(urllib.request.proxy_bypass, ["intranet.invalid", "127.0.0.2:4200"]))


def test_a_proxy_from_the_systems_settings_stays_in_use(proxy, monkeypatch):
    # As Python does on Windows and macOS.
    monkeypatch.setattr(
        urllib.request, "getproxies", lambda: urllib.request.getproxies_environment() or {"http": proxy.url}
    )
    bypass_proxy_for_loopback()
    assert urllib.request.getproxies() == {"http": proxy.url, "no": "localhost,127.0.0.1,::1"}


@pytest.mark.slow
def test_a_blocks_variables_hold_for_its_own_recipe_only(filled, served, monkeypatch):
    from prefect.blocks.system import Secret
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from safelight.api.opening import opened
    from safelight.flows import finetune

    seen = []

    class Guarded(MemoryFileSystem):
        protocol = "guarded"

        def __init__(self, password=None, **options):
            super().__init__(**options)
            self.credentials = password, os.environ.get("GOOGLE_DUMMY")

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("guarded:/"))

        def cat_file(self, *arguments, **options):
            seen.append(self.credentials)
            return super().cat_file(*arguments, **options)

    def used_by(work, block):
        seen.clear()
        work(str(filled.write(store=store, credentials=block and f"secret/{block}")))
        return set(seen)

    def run(recipe):
        finetune(recipe, until="scan")

    def open_store(recipe):
        with opened(recipe) as loaded:
            Store(loaded.store)

    fsspec.register_implementation("guarded", Guarded, clobber=True)
    store = f"guarded://{uuid.uuid4().hex}"
    monkeypatch.setenv("GOOGLE_DUMMY", "own")
    monkeypatch.setattr("safelight.api.opening.quiet_prefect", contextlib.nullcontext)
    with temporary_settings({PREFECT_API_URL: served}):
        Secret(value={"FSSPEC_GUARDED": {"password": "first"}}).save("first", overwrite=True)
        Secret(value={"GOOGLE_DUMMY": "second"}).save("second", overwrite=True)
        for work in (run, open_store):
            assert used_by(work, "first") == {("first", "own")}
            assert used_by(work, "second") == {(None, "second")}
            assert used_by(work, None) == {(None, "own")}
    assert "FSSPEC_GUARDED" not in os.environ


def test_each_clouds_listing_gives_a_time_and_a_stamp():
    then = datetime(2020, 1, 2, tzinfo=UTC)
    for info in (
        {"LastModified": then, "ETag": '"a"'},  # s3fs
        {"updated": "2020-01-02T00:00:00.000Z", "etag": '"a"'},  # gcsfs
        {"last_modified": then, "etag": '"a"'},  # adlfs
    ):
        assert _remote_stat({"size": 3, **info}) == (3, then.timestamp(), '3:"a"')


def test_a_file_on_the_hub_is_stamped_by_its_blob_and_a_new_commit_is_seen(monkeypatch):
    blob = {"type": "file", "path": "a.png", "size": 3, "oid": "first"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with serving(lambda path: (200, [blob] if "/tree/" in path else {"id": "some/photos"})) as url:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": url, "token": False})
        assert Folder("hf://datasets/some/photos").walk()["a.png"].fingerprint == "3:first"
        blob["oid"] = "second"
        assert Folder("hf://datasets/some/photos").stat("a.png").fingerprint == "3:second"


@pytest.mark.parametrize(
    "refusal",
    [
        OSError("Forbidden: b/bucket/o/store.json\nno storage.objects.get access"),  # gcsfs
        type("HttpResponseError", (Exception,), {"response": types.SimpleNamespace(status_code=403)})(),
    ],
    ids=["gcsfs", "azure"],
)
def test_a_refusal_by_any_cloud_names_the_credentials(monkeypatch, refusal):
    def refuse(*_, **__):
        raise refusal

    for method in ("cat_file", "find", "info", "pipe_file"):
        monkeypatch.setattr(MemoryFileSystem, method, refuse)
    with pytest.raises(UserError, match="Check the credentials"):
        Store("memory://refused")
    folder = Folder("memory://refused")
    for access in (folder.walk, folder.stat, lambda: folder.write("a", b"")):
        with pytest.raises(PermissionError):
            access()


def test_an_edit_that_keeps_size_and_time_changes_the_stamp(tmp_path):
    folder, path = Folder(str(tmp_path)), tmp_path / "a"
    path.write_text("old")
    before, times = wait_for(lambda: folder.stat("a").fingerprint), path.stat()
    assert folder.walk()["a"].fingerprint == before
    path.write_text("new")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert wait_for(lambda: folder.stat("a").fingerprint) != before


def test_on_windows_the_stamp_has_the_change_time_and_not_the_creation_time(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("x")
    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    monkeypatch.setattr(windows, "change_time_ns", lambda _: 12345)
    assert Folder(str(tmp_path)).walk()["a"].fingerprint.split(":")[2] == "12345"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """It has the file `a` open, which locks it as on Windows."""
    (tmp_path / "a").write_bytes(b"old")
    with open(tmp_path / "a", "rb") as file:

        def locking(action):
            def locked(*paths):
                if not file.closed and file.name in map(str, paths):
                    raise PermissionError(13, "Access is denied")
                action(*paths)

            return locked

        if not windows.IS_WINDOWS:
            monkeypatch.setattr(windows, "IS_WINDOWS", True)
            monkeypatch.setattr(os, "replace", locking(os.replace))
            monkeypatch.setattr(os, "unlink", locking(os.unlink))
        yield file


@pytest.mark.parametrize("change", ["write", "remove"])
def test_a_change_waits_for_a_reader_to_close_the_file(tmp_path, reader, monkeypatch, change):
    monkeypatch.setattr(time, "sleep", lambda _: reader.close())
    folder = Folder(str(tmp_path))
    folder.write("a", b"new") if change == "write" else folder.remove("a")
    assert reader.closed
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"] * (change == "write")


def test_a_file_that_stays_open_is_named(tmp_path, reader):
    path = str(tmp_path / "a")
    with pytest.raises(PermissionError, match="Another program has it open") as caught:
        windows.retry_while_locked(lambda: os.unlink(path), path, seconds=0)
    assert caught.value.filename == path


def test_long_paths_work(tmp_path, monkeypatch):
    folder, name = Folder(str(tmp_path)), "/".join(["d" * 100] * 3)
    folder.write(name, b"x")
    assert (list(folder.walk()), folder.read(name), folder.stat(name).size) == ([name], b"x", 1)
    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    backward = name.replace("/", "\\")
    assert windows.long_path(f"C:\\store/{name}") == rf"\\?\C:\store\{backward}"
    assert windows.long_path(rf"\\nas\share/{name}") == rf"\\?\UNC\nas\share\{backward}"


def test_a_dead_holders_lease_is_free_at_once_also_on_windows(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        pass
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert leases.has_died(leases.this_host(), process.pid)
        assert not leases.has_died(leases.this_host(), os.getpid())
        assert not leases.has_died("elsewhere", process.pid)


def test_printed_commands_suit_the_shell(monkeypatch):
    monkeypatch.setattr(shell, "sys", types.SimpleNamespace(platform="linux"))
    assert (shell.quoted("a b.toml"), shell.assignment("A", "b")) == ("'a b.toml'", "export A=b")
    shell.sys.platform = "win32"
    assert (shell.quoted(r"C:\a\b.toml"), shell.quoted(r"C:\a b")) == (r"C:\a\b.toml", r'"C:\a b"')
    assert shell.assignment("A", "b") == '$env:A = "b"'


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("make"), reason="needs make")
def test_make_recovers_from_a_failed_venv(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    # Debian's Python without its python3-venv package fails like this, after it has made bin/python.
    broken = tmp_path / "broken"
    broken.write_text(
        '#!/bin/sh\n[ "$1" = -c ] && exit\nmkdir -p "$3/bin"; ln -s "$0" "$3/bin/python"; exit 1\n'
    )
    broken.chmod(0o755)

    def make(*arguments):
        return subprocess.run(
            ["make", "VENV=.venv", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    assert make("demo", f"PYTHON={broken}").returncode
    assert "-m venv" in make("demo", "--dry-run").stdout
    assert not make(".venv/bin/activate", f"PYTHON={sys.executable}").returncode
    assert (tmp_path / ".venv/bin/python").resolve() == Path(sys.executable).resolve()
