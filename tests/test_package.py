import ast
import dataclasses
import inspect
import re
import shutil
import subprocess
import sys
import typing
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["cli", "web", "api", "flows", "tasks", "trainer", "data", "models", "store", "configs"]
WITH_PREFECT = {
    *(f"api/{name}" for name in ("queue_runner", "run_queue", "server", "server_process")),
    *(f"flows/{name}" for name in ("_finetune", "artifacts", "deployments")),
    *(f"tasks/engine/{name}" for name in ("credentials", "events", "ui", "wrapper")),
    "tasks/workers/fan_out",
}


def files(folder):
    return [path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def imports(path):
    """The top-level name of each: a library's, or one of the project's folders."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level in (0, len(path.relative_to(ROOT).parts)):
            yield from [node.module.partition(".")[0]] if node.module else (a.name for a in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    forbidden = set(LAYERS[: LAYERS.index(layer)])
    forbidden |= {"demo"} if layer != "api" else set()
    forbidden |= set(LAYERS[3:-1]) if layer in ("cli", "web") else set()  # they have only api and configs
    forbidden |= {"torch", "diffusers", "transformers"} if layer != "trainer" else set()
    for path in (path for path in files(layer) if path.suffix == ".py"):
        may_use_prefect = path.relative_to(ROOT).with_suffix("").as_posix() in WITH_PREFECT
        assert not set(imports(path)) & (forbidden if may_use_prefect else forbidden | {"prefect"}), path


def test_the_trainers_modules_do_not_import_the_worker_that_calls_them():
    for path in (ROOT / "trainer").rglob("*.py"):
        assert path.parent.name == "worker" or ".worker" not in path.read_text("utf-8"), path


def test_no_untyped_value_crosses_from_the_api_to_the_commands():
    """But for `details`, which release 0.1 made public as it is, and which the commands do not read."""
    from safelight.api.values import as_json

    def untyped(annotation, seen):
        if annotation is typing.Any or annotation in (dict, list):
            yield annotation
        elif dataclasses.is_dataclass(annotation) and annotation not in seen:
            hints = typing.get_type_hints(annotation)
            for name in (field.name for field in dataclasses.fields(annotation)):
                if name != "details" and not name.startswith("_"):
                    yield from untyped(hints[name], {*seen, annotation})
        for argument in typing.get_args(annotation):
            yield from untyped(argument, seen)

    checked = 0
    for path in (ROOT / "cli").rglob("*.py"):
        text = path.read_text("utf-8")
        assert ".details" not in text, path
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("api"):
                module = __import__(f"safelight.{node.module}", fromlist=[alias.name for alias in node.names])
                for value in (getattr(module, alias.name) for alias in node.names):
                    used = (
                        re.findall(rf"\b{value.__name__.rpartition('.')[2]}\.(\w+)\(", text)
                        if inspect.ismodule(value)
                        else []
                    )
                    for each in [getattr(value, name) for name in used] or [value]:
                        is_function = inspect.isfunction(each) and each is not as_json
                        # An opened store or run is a handle, which a command only passes back.
                        kind = typing.get_type_hints(each).get("return") if is_function else each
                        if getattr(kind, "__name__", "") != "StoredRun":
                            assert not list(untyped(kind, set())), (path, each)
                            checked += 1
    assert checked > 50


def test_the_wheel_holds_every_source_and_data_file(tmp_path):
    folders = [*LAYERS, "demo"]
    for name in folders:
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {
        f"safelight/{path.relative_to(ROOT).as_posix()}" for name in folders for path in files(name)
    }
