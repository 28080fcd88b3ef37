"""Python imports this as it starts. It makes any trainer wait after each step for its turn in `race.py`."""

import importlib.abc
import os
import sys
from multiprocessing.connection import Client


def watch(torch):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    connections = []

    def wait(*_):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        connections[:] = connections or [Client(os.environ["RACE_SOCKET"])]
        connections[0].send(torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0)
        if connections[0].recv() == "keep freed memory":
            import ctypes

            ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
            ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD

    register_optimizer_step_post_hook(wait)


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "diffusers" and hasattr(torch := sys.modules.get("torch"), "optim"):
            sys.meta_path.remove(self)
            watch(torch)


sys.meta_path.insert(0, Finder())
