"""The manual is true of the product."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from safelight.cli.main import app
from safelight.configs import load_recipe
from safelight.configs.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = shlex.split(
    "--set train.steps=3 --set train.save_every=1 --set evaluate.steps=1 --set check.gate=false "
    """--set 'evaluate.subject_model=""' --set 'evaluate.prompt_model=""'"""
)


def blocks(language, pages=PAGES):
    return [
        block
        for page in pages
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


def test_the_reference_is_that_of_the_schema():
    assert (ROOT / "docs/recipe.md").read_text("utf-8") == reference(), (
        "run: safelight schema --markdown > docs/recipe.md"
    )


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            file = page.parent / (target or page.name)
            assert file.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
                assert anchor in (re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings), page


def test_every_command_and_every_setting_that_a_guide_names_exists():
    assert {name for name in get_command(app).commands if name != "import-kohya"} <= set(
        re.findall(r"`(\w+)", (ROOT / "docs/commands.md").read_text("utf-8"))
    )
    tables = re.split(r"^## `\[+(\w+)\]+`", reference(), flags=re.MULTILINE)[1:]
    rows = dict(zip(tables[::2], tables[1::2], strict=True))
    for page in PAGES:
        for table, name in re.findall(r"`(\w+)\.(\w+)[` ]", page.read_text("utf-8")):
            if table in rows and name not in ("py", "json", "html"):
                assert f"| `{name}` |" in rows[table] or f"{table}.{name}]" in reference(), (page, name)


def test_recipes_in_the_manual_are_valid():
    examples = blocks("toml")
    assert len(examples) >= 3
    for text in examples:
        load_recipe({"model": {"source": "a/b"}, "datasets": [{"path": "x"}], **tomllib.loads(text)})


def follow(project, *pages):
    """Run the pages' commands on a miniature, where 200 steps become one."""
    for index in range(5, 8):
        project.add_image(f"../photos/{index}.jpg", index, size=(64, 64))
    lines = "".join(blocks("sh", [ROOT / f"docs/{name}.md" for name in pages])).splitlines()
    for line in lines:
        line = re.sub(r"(?<=[ ,])[24]00\b", lambda found: str(int(found[0]) // 200), line)
        line = line.replace("stabilityai/stable-diffusion-xl-base-1.0", "miniature:flux")
        _, command, *arguments = shlex.split(line, comments=True)
        project.cli(command, *arguments, *(SHORT if command == "init" else ()))
        if command == "init":
            (project.root / "other.toml").write_text(
                (project.root / "recipe.toml").read_text("utf-8"), "utf-8"
            )
    return len(lines)


@pytest.mark.slow
def test_the_documented_commands_run(project, served):
    pages = "first-lora", "photos", "runs", "bad-result", "out-of-memory", "commands", "datasets", "store"
    assert follow(project, *pages) > 25
    assert all((project.root / name).exists() for name in ("moon.png", "loras/rex.safetensors", "try"))
    # These install Safelight, need a GPU or another trainer's files, or have tests of their own.
    elsewhere = {"README", "app", "setup", "performance", "importing", "editing", "cluster"}
    assert {page.stem for page in PAGES if blocks("sh", [page])} == {*pages, *elsewhere}


@pytest.mark.slow
@pytest.mark.thorough
def test_the_documented_python_runs(project, served):
    for index in range(3):
        project.add_image(f"../photos/{index}.jpg", index, "a sks dog")
    project.write(model={"source": "miniature:flux"}, dataset={"path": "photos"}, train={"save_every": 1})
    code = "".join(blocks("python", [ROOT / "docs/python.md"]))
    done = subprocess.run([sys.executable, "-c", code], cwd=project.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("test.safetensors\n")
    assert all((project.root / name).exists() for name in ("try.safetensors", "grid-prompt2-seed2.png"))
