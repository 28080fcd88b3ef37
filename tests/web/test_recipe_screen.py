import json

import pytest
from browser_app import expect_finish, follow, press
from playwright.sync_api import expect

from safelight.configs import load_recipe

pytestmark = pytest.mark.slow
RECIPE = """# Mine.
[model]
source = "miniature:flux"

[[datasets]]
path = "data"  # the photos

[train]
# Few, for now.
steps = 2  # was 3
learning_rate = 1e-3
"""


def test_the_form_has_errors_at_its_fields_keeps_comments_and_shows_the_plan(window, filled):
    (file := filled.root / "recipe.toml").write_text(RECIPE)
    page = window.open("/recipe", recipe=filled.file)
    expect(page.locator(".plan")).to_contain_text("2 steps")
    expect(page.locator(".plan tr", has_text="latents")).to_contain_text("will run")
    expect(page.locator(".plan")).to_contain_text("A miniature trains on any machine")
    expect(page.locator("[id='train.warmup']")).to_be_hidden()

    (steps := page.locator("[id='train.steps']")).fill("many")
    page.get_by_label("Find a setting").fill("warmup")
    page.locator("[id='train.warmup']").fill("1")
    press(page, "Save")
    expect(page.locator("[id='train.steps-help'] .wrong")).to_be_visible()
    expect(steps).to_have_attribute("aria-invalid", "true")
    assert file.read_text() == RECIPE
    expect_finish(page)
    steps.fill("7")
    page.keyboard.press("Enter")
    expect(page.locator(".plan")).to_contain_text("7 steps")
    assert file.read_text() == RECIPE.replace("steps = 2", "steps = 7") + "warmup = 1\n"

    file.write_text(theirs := file.read_text().replace("1e-3", "5e-4"))
    steps.fill("9")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("train.learning_rate is now 5e-4")
    assert file.read_text() == theirs
    press(page, "Save")
    expect(page.get_by_text("✓ Saved")).to_be_visible()
    assert file.read_text() == theirs.replace("steps = 7", "steps = 9")


def test_a_broken_recipe_is_mended_as_text(window, filled):
    (file := filled.root / "recipe.toml").write_text(RECIPE.replace("[train]", "[train"))
    page = window.open()
    follow(page, filled.file)
    expect(page.get_by_role("alert")).to_contain_text("line 8")
    page.get_by_label("The recipe's text").fill(RECIPE)
    file.write_text(theirs := RECIPE + "# From an editor.\n")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("From an editor")
    assert file.read_text() == theirs
    expect_finish(page)
    press(page, "Replace that with mine")
    expect(page.locator(".plan")).to_contain_text("2 steps")
    assert file.read_text() == RECIPE


def test_another_trainers_settings_become_a_project(window, app, project):
    project.add_image("10_sks star/a.png", 0)
    settings = {
        "pretrained_model_name_or_path": "miniature:sd15",
        "train_data_dir": str(project.data),
        "LoRA_type": "Standard",
        "network_dim": 6,
        "max_train_steps": 12,
    }
    page = window.open("/import")
    page.get_by_label("Name of the new project").fill("from kohya")
    file = {"name": "rex.json", "mimeType": "application/json", "buffer": json.dumps(settings).encode()}
    page.get_by_label("The file of settings").set_input_files(file)
    press(page, "Import")
    expect(page.get_by_role("heading", name="Imported from the kohya_ss GUI")).to_be_visible()
    expect_finish(page)
    follow(page, "See the recipe")
    expect(page.locator("[id='method.rank']")).to_have_value("6")
    assert load_recipe(app.folder / "from kohya/recipe.toml").train.steps == 12
