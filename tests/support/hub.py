"""A Hugging Face hub on loopback that can be told to misbehave."""

import contextlib
import functools
import hashlib
import http.server
import io
import json
import os
import re
import shutil
import threading
import urllib.parse
from pathlib import Path

_ROUTE = re.compile(
    r"(?P<api>/api/models)?/(?P<name>[^/]+/[^/]+)(/(revision|resolve)/(?P<commit>[^/]+))?/?(?P<file>.*)"
)
_REFUSALS = {"owner/gated": {"X-Error-Code": "GatedRepo"}, "owner/forbidden": {}}


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def _opened(content):
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


@functools.cache
def _size_and_hash(content):
    with _opened(content) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return file.seek(0, os.SEEK_END), digest


class _Handler(http.server.BaseHTTPRequestHandler):
    def _answer(self, status, size=0, headers=()):
        self.send_response(status)
        for header in {"Content-Length": size, **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        hub, route = self.server, _ROUTE.fullmatch(urllib.parse.urlsplit(self.path).path)
        name, file = route["name"], "listing" if route["api"] else route["file"]
        if name in _REFUSALS:
            return self._answer(403, headers=_REFUSALS[name])
        commits = hub.commits.get(name, {})
        commit = route["commit"] if route["commit"] in commits else next(reversed(commits), None)
        if commit is None or not (route["api"] or file in commits[commit]):
            return self._answer(404, headers={"X-Error-Code": "EntryNotFound" if commit else "RepoNotFound"})
        fault = hub.faults[file].pop(0) if self.command == "GET" and hub.faults.get(file) else None
        if isinstance(fault, int):
            return self._answer(fault)
        if not route["api"]:
            return self._send_file(file, commits[commit][file], commit, fault)
        siblings = []
        for file, content in commits[commit].items():
            size, digest = _size_and_hash(content)
            large = {"lfs": {"size": size, "sha256": digest, "pointerSize": 134}}
            siblings.append(
                {"rfilename": file, "size": size, "blobId": digest[:40]}
                | (large if file.endswith(".safetensors") else {})
            )
        body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        self._answer(200, len(body))
        return self.wfile.write(body)

    do_HEAD = do_GET

    def _send_file(self, name, content, commit, fault):
        size, digest = _size_and_hash(content)
        start = 0 if fault == "no range" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        self._answer(206 if start else 200, size - start, {"X-Repo-Commit": commit, "ETag": f'"{digest}"'})
        if self.command == "HEAD":
            return
        self.server.sent.append((name, start))
        with _opened(content) as file:
            file.seek(start)
            if fault == "cut":
                self.wfile.write(file.read((size - start) // 2))
            elif fault == "damaged":
                self.wfile.write(bytes(size - start))
            else:
                shutil.copyfileobj(file, self.wfile)

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.faults = {}
        """For a file or "listing", its next answers: a status, "cut", "damaged" or "no range"."""
        self.sent = []
        """Each file that was sent, and from which byte."""
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
        }

    def commit(self, name, files):
        """`files` has bytes or a path for each name."""
        commits = self.commits.setdefault(name, {})
        commits[f"{len(commits) + 1:040x}"] = dict(files)

    def env(self, offline=False):
        return {**os.environ, **self.variables, "HF_HUB_OFFLINE": str(int(offline))}

    def weights_sent(self):
        return sorted(name for name, _ in self.sent if name.endswith((".safetensors", ".bin")))


@contextlib.contextmanager
def serving(home):
    with Hub(home) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
