"""The manual is true of the product."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import tomlkit

from safelight.configs import load_recipe
from safelight.configs.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_recipes_in_the_manual_are_valid():
    examples = blocks("toml")
    assert len(examples) >= 3
    for text in examples:
        load_recipe({"model": {"source": "a/b"}, "datasets": [{"path": "x"}], **tomllib.loads(text)})


@pytest.mark.slow
@pytest.mark.thorough
def test_the_documented_commands_run(project, served):
    for index in range(3):
        project.add_image(f"../photos/{index}.jpg", index, size=(128, 128))
    pages = [ROOT / f"docs/{name}.md" for name in ("first-lora", "evaluation", "store", "operations")]
    lines = [line for block in blocks("sh", pages) for line in block.splitlines()]
    assert len(lines) > 10
    for line in lines:
        _, command, *arguments = shlex.split(
            line.replace("stabilityai/stable-diffusion-xl-base-1.0", "miniature:sdxl")
        )
        project.cli(command, *arguments)
        if command == "init":  # a shorter run, which downloads nothing
            recipe = project.root / "recipe.toml"
            settings = tomlkit.parse(recipe.read_text("utf-8"))
            settings["train"]["steps"] = 2
            settings["evaluate"].update(steps=1, subject_model="", prompt_model="")
            recipe.write_text(tomlkit.dumps(settings), "utf-8")
    assert (project.root / "moon.png").exists()
