import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["cli", "flows", "tasks", "trainer", "data", "models", "store", "configs"]
WITH_PREFECT = {
    "cli/server",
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
    forbidden |= {"demo"} if layer != "cli" else set()
    forbidden |= {"torch", "diffusers", "transformers"} if layer != "trainer" else set()
    for path in (path for path in files(layer) if path.suffix == ".py"):
        may_use_prefect = path.relative_to(ROOT).with_suffix("").as_posix() in WITH_PREFECT
        assert not set(imports(path)) & (forbidden if may_use_prefect else forbidden | {"prefect"}), path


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
