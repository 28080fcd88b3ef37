"""A CUDA device that computes on the CPU. docs/speed.md says what it shows, and what it cannot.

`prepare` has to be called before torch is imported. Then `driver.plugged_in(Card())` makes torch find the
card, in this process. `environment` does that for the workers of a command.
"""

import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

_HERE = Path(__file__).parent
VARIABLE = "SIMULATED_GPU"


@functools.cache
def prepare():
    """Load the device's native half, and return it. None without torch's CPU build or a C++ compiler."""
    home, source = Path(importlib.util.find_spec("torch").origin).parent, _HERE / "backend.cpp"
    if sys.platform != "linux" or not shutil.which("c++") or any(home.glob("lib/libc10_*")):
        return None
    assert "torch" not in sys.modules, "torch looks for its backends once, as it is imported"
    name = hashlib.sha256(source.read_bytes() + (home / "version.py").read_bytes() + bytes(home)).hexdigest()
    library = Path(tempfile.gettempdir(), f"simulated-gpu-{os.getuid()}-{name[:16]}.so")
    with FileLock(f"{library}.lock"):
        if not library.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
            links = [f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["c++", source, *flags, *links, "-o", f"{library}.new"], check=True)
            os.replace(f"{library}.new", library)
    return ctypes.CDLL(str(library))


def environment(**card):
    """The variables that give each worker of a command a `Card` with those arguments."""
    return {VARIABLE: json.dumps(card), "PYTHONPATH": f"{_HERE / 'site'}{os.pathsep}{_HERE.parent}"}
