"""Whether torch can use this machine's GPU, and if not, why and what fixes it."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.backends import cuda as cuda_backend

from ..configs.installing import reinstall_torch

_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's compatibility table
_TURING = 7.5  # CUDA 13 drops every GPU before it
_MAXWELL = 5.0  # and the builds for CUDA 12.6 every GPU before this
_HIDING = "CUDA_VISIBLE_DEVICES"


class NvidiaGpu(NamedTuple):
    name: str
    driver: str
    capability: float | None
    """None from a driver too old to say."""


class GpuProblem(NamedTuple):
    part: str
    """What is at fault: `torch`, `driver` or `gpu`."""
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


def _query(fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=30
    )
    return [] if done.returncode else [line.split(", ") for line in done.stdout.splitlines() if ", " in line]


def nvidia_gpus() -> list[NvidiaGpu] | None:
    """The GPUs that the driver sees, whatever torch's build. None without NVIDIA's driver."""
    try:
        rows = _query("name,driver_version,compute_cap") or _query("name,driver_version")
    except (OSError, subprocess.TimeoutExpired):
        return None
    return [
        NvidiaGpu(name, driver, float(rest[0]) if rest and rest[0][:1].isdigit() else None)
        for name, driver, *rest in rows
    ]


def local_gpu() -> torch.device:
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def _has_windows_driver() -> bool:
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def free_vram(device: torch.device) -> int:
    """In bytes. Under Windows' driver model CUDA sees no other program's memory, but the driver does."""
    free = torch.cuda.mem_get_info(device)[0]
    if _has_windows_driver():
        own = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        with contextlib.suppress(OSError, subprocess.TimeoutExpired, KeyError, ValueError):
            by_gpu = {uuid: mebibytes for uuid, mebibytes in _query("uuid,memory.free")}  # noqa: C416
            free = min(free, int(by_gpu[own].removesuffix(" MiB")) * 2**20)
    return free


def gpu_names(device: str) -> list[str]:
    """The GPUs that this process answers for, given `train.device`. A node's first rank has all its ranks'.

    It makes no CUDA context, whose few hundred MB the run that has the GPU may have planned on.
    """
    if not (device in ("auto", "cuda") and torch.cuda.is_available()):
        return ["mps"] if device in ("auto", "mps") and torch.backends.mps.is_available() else []
    count = 0 if int(os.environ.get("LOCAL_RANK", 0)) else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return [
        str(torch.cuda.get_device_properties(n).uuid) for n in range(min(count, torch.cuda.device_count()))
    ]


def attention_kernel(dtype: torch.dtype, *, masked: bool) -> str:
    """The best of torch's kernels that can train attention on the GPU. `math` is many times slower."""
    heads = torch.zeros(1, 2, 128, 64, dtype=dtype, device=local_gpu(), requires_grad=True)
    mask = heads.new_zeros(1, 1, 1, 128) if masked else None
    call = cuda_backend.SDPAParams(heads, heads, heads, mask, 0.0, False, False)
    kernels = {
        "flash": cuda_backend.can_use_flash_attention,
        "cuDNN": cuda_backend.can_use_cudnn_attention,
        "memory-efficient": cuda_backend.can_use_efficient_attention,
    }
    return next((name for name, can_use in kernels.items() if can_use(call)), "math")


@functools.cache
def _has_kernels() -> bool:
    try:
        torch.ones(1, device=local_gpu()).add_(1).item()
    except RuntimeError as error:
        if "no kernel image" in str(error):
            return False
        raise
    return True


def cuda_works() -> bool:
    """torch calls a GPU available even if its build has no kernels for it."""
    return torch.cuda.is_available() and _has_kernels()


def diagnose(gpus: Sequence[NvidiaGpu], cuda: str | None, is_seen: bool) -> GpuProblem:
    """Why a torch built for that `cuda` cannot use these GPUs. `is_seen` is `torch.cuda.is_available()`."""
    if not gpus:
        cause = "NVIDIA's driver is installed, but nvidia-smi finds no GPU."
        return GpuProblem("driver", cause, "Restart the machine, or install the driver again.")
    name, driver, capability = gpus[0]
    version, is_old = int(driver.partition(".")[0]), capability is not None and capability < _TURING
    command = reinstall_torch("cu126" if is_old else "auto")
    if capability is not None and capability < _MAXWELL:
        return GpuProblem("gpu", f"The {name} is too old for torch.", "Use another GPU.")
    if version < min(_LEAST_DRIVER.values()):
        cause = f"NVIDIA's driver {driver} is too old for torch to use the {name}."
        return GpuProblem("driver", cause, f"Update the driver, then run: {command}")
    if cuda is None:
        return GpuProblem(
            "torch", f"This torch was built without CUDA, so it cannot use the {name}.", f"Run: {command}"
        )
    major = int(cuda.partition(".")[0])
    if is_seen or (is_old and major >= 13):
        return GpuProblem(
            "torch", f"This torch (CUDA {cuda}) has no kernels for the {name}.", f"Run: {command}"
        )
    if version < (least := _LEAST_DRIVER.get(major, max(_LEAST_DRIVER.values()))):
        cause = (
            f"This torch (CUDA {cuda}) needs NVIDIA's driver {least} or later, and the {name} has {driver}."
        )
        return GpuProblem("driver", cause, f"Update the driver, or run: {command}")
    if _HIDING in os.environ:
        return GpuProblem("gpu", f"{_HIDING} hides the {name} from torch.", "Unset it.")
    cause = f"The driver sees the {name}, but torch cannot start CUDA."
    return GpuProblem("gpu", cause, "Restart the machine. In a container, give it the GPU with --gpus all.")


def gpu_problem() -> GpuProblem | None:
    """Why torch cannot use this machine's GPU. None if it can, or if the machine has none."""
    if cuda_works() or torch.backends.mps.is_available():
        return None
    if (gpus := nvidia_gpus()) is not None:
        return diagnose(gpus, torch.version.cuda, torch.cuda.is_available())
    if os.path.exists("/dev/kfd") and not torch.version.hip:
        cause = "This torch was built without ROCm, so it cannot use the AMD GPU."
        return GpuProblem("torch", cause, f"Run: {reinstall_torch('auto')}")
    return None
