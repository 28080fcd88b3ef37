"""`doctor`'s checks of the machine. Each failure says what fixes it."""

from __future__ import annotations

import contextlib
import importlib.util
import platform
import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
from rich.filesize import decimal

from ...configs.installing import install_extra
from ...models.families import FAMILIES
from ...models.hub.downloads import is_busy, retried, status_of
from ...models.hub.repository import why_unreachable
from ...tasks.workers.process import WorkerProcess
from ...trainer.protocol.requests import DescribeMachine

_LIBRARIES = ("safelight", "diffusers", "transformers", "peft", "prefect")
_EXTRAS = {
    "s3": "s3fs",
    "gcs": "gcsfs",
    "ray": "prefect_ray",
    "heic": "pillow_heif",
    "8bit": "bitsandbytes",
    "prodigy": "prodigyopt",
    "tagger": "timm",
    "tensorboard": "tensorboard",
}


@dataclass(frozen=True)
class MachineCheck:
    name: str
    ok: bool
    detail: str


def check_system() -> MachineCheck:
    def version(library: str) -> str:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return f"{library} {metadata.version(library)}"
        return f"no {library}"

    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    hardware = f"{psutil.cpu_count()} cores, {decimal(psutil.virtual_memory().total)} of RAM"
    software = ", ".join([f"Python {platform.python_version()}", *map(version, _LIBRARIES)])
    return MachineCheck("system", True, f"{system}, {hardware}; {software}")


def check_torch() -> tuple[str, list[MachineCheck]]:
    """The device that `auto` means, and the checks of torch's build, the driver and the GPU."""
    with contextlib.closing(WorkerProcess()) as worker:
        found = worker.call(DescribeMachine(), None, lambda _: None)
    return found.device, [
        MachineCheck(name, name != found.fault, detail) for name, detail in found.details.items()
    ]


def check_disk(name: str, folder: Path, needed: int, fix: str) -> MachineCheck:
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    detail = f"{decimal(free)} free in {folder}"
    if free < needed:
        return MachineCheck(
            name, False, f"{detail}, and about {decimal(needed)} is needed. Make room, or {fix}."
        )
    return MachineCheck(name, True, detail)


def check_extras() -> MachineCheck:
    """An absent one is no failure until a recipe needs it."""
    present = [extra for extra, module in _EXTRAS.items() if importlib.util.find_spec(module)]
    detail = f"installed: {', '.join(present) or 'none'}"
    if absent := [extra for extra in _EXTRAS if extra not in present]:
        detail += f"; to add one of {', '.join(absent)}: {install_extra(absent[0])}"
    return MachineCheck("extras", True, detail)


def check_hub() -> MachineCheck:
    import huggingface_hub as hub
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return MachineCheck(
            "hub", True, "not asked, as HF_HUB_OFFLINE is set; only downloaded models can be used"
        )
    try:
        retried(lambda: hub.HfApi().model_info(FAMILIES["sdxl"].configs, timeout=10), is_busy)
    except Exception as error:  # the hub's client raises many kinds, not all of them its own
        if status_of(error) in (401, 403) and hub.get_token():
            return MachineCheck("hub", False, "it refuses the saved token. Run: hf auth login --force")
        fix = "Check the connection. Behind a proxy set HTTPS_PROXY, and for a mirror HF_ENDPOINT."
        return MachineCheck("hub", False, f"{why_unreachable(error).removesuffix(' for it')}. {fix}")
    login = "with a token" if hub.get_token() else "without a token; gated models need `hf auth login`"
    return MachineCheck("hub", True, f"reached {login}")
