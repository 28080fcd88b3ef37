"""Models from the Hugging Face hub: the configs, the tokenizers, and one variant of the weights."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...configs.errors import SafelightError, Stopped, UserError
from ...store.disk import full_disk_message
from ...store.folder import Folder
from .downloads import CorruptDownload, DownloadListener, download, is_busy, retried, size_of, status_of

_WEIGHTS = re.compile(
    r"(diffusion_pytorch_model|model)(?:\.(?P<before>\w+))?(?:-\d+-of-\d+)?(?:\.(?P<after>\w+))?\.safetensors"
)
INDEXES = ("model_index.json", "modular_model_index.json")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


def one_variant(names: Iterable[str], preferred: Sequence[str | None]) -> list[str]:
    """Of the files in a component's folder, the weights of the first variant that it has."""
    variants: dict[str | None, list[str]] = {}
    for name in sorted(names):
        if match := _WEIGHTS.fullmatch(name):
            variants.setdefault(match["before"] or match["after"], []).append(name)
    return next((variants[variant] for variant in preferred if variant in variants), [])


def variant_order(variant: str | None, *, from_hub: bool) -> tuple[str | None, ...]:
    if variant:
        return variant, None
    return ("fp16", None, "bf16") if from_hub else (None, "fp16", "bf16")


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def why_unreachable(error: BaseException) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, CorruptDownload):
        return str(error)
    status = status_of(error)
    return f"the hub answers {status} for it" if status else "the hub cannot be reached"


def _files_in(snapshot: Path) -> list[str]:
    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]


def _folders_with_weights(files: Iterable[str]) -> set[str]:
    return {file.rpartition("/")[0] for file in files if file.endswith(".safetensors")}


class Repository:
    """One commit of a hub repository, in the hub's own cache. Without a network, the remembered commit."""

    def __init__(self, name: str, revision: str | None, setting: str, *, any_layout: bool = False) -> None:
        from huggingface_hub import errors, utils

        utils.disable_progress_bars()
        utils.logging.set_verbosity_error()
        self.name, self._setting, self._revision = name, setting, revision or "main"
        self._home = hub_cache() / f"models--{name.replace('/', '--')}"
        self._listed: dict[str, Any] = {}
        self.offline_because: str | None = None
        try:
            info = retried(lambda: self._info(revision), is_busy)
        except errors.RevisionNotFoundError:
            raise UserError(
                f"model.revision: {name} has no revision {revision}. Check its spelling."
            ) from None
        except Exception as error:  # the hub's client raises many kinds, not all of them its own
            self._use_remembered(error)
            return
        self._listed = {sibling.rfilename: sibling for sibling in info.siblings or ()}
        self.files, self.folder = list(self._listed), self._home / "snapshots" / info.sha
        first = next((file for file in (*INDEXES, "config.json") if file in self.files), None)
        if first is None and not any_layout:
            raise UserError(
                f"{setting}: {name} is not in the diffusers layout. "
                "Download its .safetensors file and give that file's path."
            )
        self._carry_over()
        self.fetch([first] if first else [])

    def _info(self, revision: str | None) -> Any:
        import huggingface_hub as hub

        info = hub.HfApi().model_info(self.name, revision=revision, timeout=10, files_metadata=True)
        if not _COMMIT.fullmatch(info.sha or ""):  # it names a folder
            raise ValueError("the listing has no commit")
        return info

    def _remembered(self) -> Path | None:
        """The snapshot that the cache has for this revision."""
        ref = self._home / "refs" / self._revision
        commit = ref.read_text("ascii").strip() if ref.is_file() else self._revision
        snapshot = self._home / "snapshots" / commit
        return snapshot if _COMMIT.fullmatch(commit) and snapshot.is_dir() else None

    def _use_remembered(self, error: Exception) -> None:
        self.offline_because = why_unreachable(error)
        if snapshot := self._remembered():
            self.folder, self.files = snapshot, _files_in(snapshot)
            return
        self._raise_if_forbidden(error)
        if self._setting == "model.configs":
            fix = "Set model.configs to a local diffusers folder of the same family; it needs no weights."
        elif status_of(error) in (401, 404):
            fix = "Check the name, run `hf auth login` if the model is private, or give a local path."
        else:
            fix = "Check the connection with `safelight doctor`, or give a local path."
        raise UserError(
            f"{self._setting}: {self.name} is not on this machine, and {self.offline_because}. {fix}"
        ) from None

    def _raise_if_forbidden(self, error: Exception) -> None:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            fix = "is gated. Accept its licence on its hub page, then run `hf auth login`."
        elif status_of(error) == 403:
            fix = (
                "is refused to your token (403). In the hub's token settings, let it read public gated "
                "repositories and this one, or run `hf auth login` with another."
            )
        else:
            return
        raise UserError(f"{self._setting}: {self.name} {fix}") from None

    def _carry_over(self) -> None:
        """Link the files that a new commit leaves unchanged, so that an edited README downloads nothing."""
        old = self._remembered()
        if old is None or old == self.folder:
            return
        with contextlib.suppress(Exception):  # what is not linked is downloaded
            before = {sibling.rfilename: sibling.blob_id for sibling in self._info(old.name).siblings}
            for file in self.missing(self._listed.keys() & _files_in(old)):
                if before.get(file) and before[file] == self._listed[file].blob_id:
                    (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                    if (old / file).is_symlink():
                        (self.folder / file).symlink_to((old / file).readlink())
                    else:
                        os.link(old / file, self.folder / file)

    def remember(self) -> None:
        """Make this the commit that is used offline, unless that would lose weights that the last one has."""
        old = self._remembered()
        if old == self.folder or _COMMIT.fullmatch(self._revision):
            return
        offered, fetched = _folders_with_weights(self.files), _folders_with_weights(_files_in(self.folder))
        if old is None or _folders_with_weights(_files_in(old)) & offered <= fetched:
            with contextlib.suppress(OSError):  # a shared cache may be read-only
                Folder(str(self._home / "refs")).write(self._revision, self.folder.name.encode())

    def names_in(self, subfolder: str) -> list[str]:
        return [file.rpartition("/")[2] for file in self.files if file.rpartition("/")[0] == subfolder]

    def missing(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).exists()]

    def bytes_to_download(self, files: Iterable[str]) -> int:
        """A low figure: a mirror may list no sizes."""
        listed = [self._listed[file] for file in self.missing(files)]
        begun = (size_of(self._partial(file.lfs.sha256)) for file in listed if file.lfs)
        return sum(file.size or 0 for file in listed) - sum(begun)

    def fetch(self, files: Iterable[str], listener: DownloadListener | None = None) -> None:
        for file in self.missing(files):
            try:
                if not (file.endswith(".safetensors") and self._fetch_large(file, listener)):
                    retried(functools.partial(self._fetch_small, file))
            except Stopped:
                raise
            except Exception as error:
                self._raise_if_forbidden(error)
                if full_disk_message(error):
                    raise not_enough_room(f"{self.name}'s {file} does not fit") from None
                if getattr(error, "errno", None):
                    raise
                raise SafelightError(
                    f"{self._setting}: {self.name}'s {file} could not be downloaded: "
                    f"{why_unreachable(error)}. Run the same command again; the download resumes."
                ) from None

    def _fetch_small(self, file: str) -> None:
        import huggingface_hub as hub

        # Not snapshot_download: if its own listing fails, it returns the folder without the files.
        hub.hf_hub_download(self.name, file, revision=self.folder.name)

    def _partial(self, sha256: str) -> Path:
        return self._home / "blobs" / f"{sha256}.safelight.incomplete"

    def _fetch_large(self, file: str, listener: DownloadListener | None) -> bool:
        """Returns False for a file that the hub keeps in git, and so has no SHA-256 for."""
        import huggingface_hub as hub

        url = hub.hf_hub_url(self.name, file, revision=self.folder.name)
        found = retried(lambda: hub.get_hf_file_metadata(url))
        sha256, size = found.etag or "", found.size or 0
        if not (size and _SHA256.fullmatch(sha256)):
            return False

        def report(done: int) -> None:
            if listener:
                listener.downloading(file, done, size)

        blob, pointer = self._home / "blobs" / sha256, self.folder / file
        lock = hub_cache() / ".locks" / self._home.name / f"{sha256}.lock"  # the hub's client takes it too
        for folder in (blob.parent, pointer.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if pointer.exists():
                return True
            if not blob.exists():
                download(url, self._partial(sha256), size, sha256, report)
                self._partial(sha256).replace(blob)
            pointer.unlink(missing_ok=True)  # a link whose blob was deleted
            try:
                pointer.symlink_to(os.path.relpath(blob, pointer.parent))
            except OSError:  # Windows allows links only in developer mode
                blob.replace(pointer)
        return True

    def fetch_configs(self, subfolder: str) -> None:
        names = [n for n in self.names_in(subfolder) if n.endswith((".json", ".txt")) and ".index." not in n]
        self.fetch(f"{subfolder}/{name}".lstrip("/") for name in names)


def not_enough_room(what: str) -> UserError:
    return UserError(
        f"The hub's cache, {hub_cache()}, is short of space: {what}. Make room, or set HF_HOME to a folder "
        "on a larger disk, and run the same command again."
    )
