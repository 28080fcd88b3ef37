import re
import signal

import httpx
import psutil
import pytest
from browser_app import (
    App,
    Window,
    download,
    drop,
    expect_finish,
    expect_pictures,
    follow,
    png,
    press,
)
from playwright.sync_api import expect
from safetensors.numpy import load
from servers import wait_for

from safelight.api import runs

pytestmark = pytest.mark.slow


def expect_status(page, status):
    expect(page.locator("h1 .badge")).to_have_text(re.compile(f"{status}|failed|crashed"))
    assert page.locator("h1 .badge").inner_text() == status, page.locator("#now").inner_text()


def weights(file):
    return {name: tensor.tobytes() for name, tensor in load(file).items()}


def test_from_photos_to_a_lora_with_a_restart_on_the_way(browser, tmp_path):
    """With the app's own Prefect server, whose queue has to outlast it."""
    recipe = tmp_path / "rex/recipe.toml"
    with App(tmp_path, {"PREFECT_HOME": str(tmp_path / ".prefect")}) as app:
        page = (first := Window(browser, app)).open()
        expect(page.get_by_role("button", name="Run the demo")).to_be_visible()
        expect(page.get_by_role("row", name="torch").first).to_be_visible()
        expect_finish(page)
        (server,) = psutil.Process(app.process.pid).children()
        (port,) = (each.laddr.port for each in server.net_connections() if each.status == "LISTEN")
        assert httpx.post(f"http://127.0.0.1:{port}/api/flow_runs/filter").status_code == 401

        follow(page, "New project")
        page.get_by_label("Name", exact=True).fill("rex")
        press(page, "Create the project")
        expect(page.get_by_role("alert")).to_contain_text("Add some photos first")
        drop(page, {f"{number}.png": png(number) for number in range(4)})
        page.get_by_label("Or another").fill("miniature:flux")
        expect_finish(page)
        expect(page.locator("[name=model]:checked")).to_have_count(0)
        press(page, "Create the project")
        expect(page.get_by_role("alert")).to_have_count(0)
        follow(page, "See the recipe")

        def train(settings):
            for name, text in settings.items():
                page.get_by_label("Find a setting").fill(name)
                page.locator(f"[id='{name}']").fill(text)
            press(page, "Train")
            page.wait_for_url("**/run?*")

        few = {"evaluate.prompts": "a sks star", "evaluate.steps": "2", "evaluate.seeds": "[0]"}
        few |= {"buckets.resolution": "64", "train.batch_size": "1", "train.warmup": "0"}
        train(few | {"train.steps": "100000", "train.save_every": "50000", "train.sample_every": "20"})
        long_run = page.url.removeprefix(app.address)
        expect(page.locator("#previews img").first).to_be_visible()
        expect(page.locator("#curves polyline").first).to_be_visible()
        expect(page.locator("#now")).to_contain_text(re.compile("about .* left"))
        expect_pictures(page)
        expect_finish(page)

        follow(page, "Recipe")
        train({"train.steps": "3", "train.save_every": "3", "train.sample_every": "", "seed": "1"})
        expect_status(page, "queued")
        recipe.write_text(recipe.read_text().replace("steps = 3", "steps = 5"))
        page.close()
        app.stop(signal.SIGKILL)
        queued, running = runs(recipe)
        step = running.step
        wait_for(lambda: running.step > step)

        page = (second := Window(browser, app.start())).open("/runs")
        expect(page.locator("#live .badge")).to_have_text(["running", "queued"])
        expect_finish(page)
        page.goto(app.address + long_run)
        press(page, "Stop and save")
        expect_status(page, "stopped")
        (saved,) = running.checkpoints
        wait_for(lambda: queued.status not in ("queued", "running"))
        assert (queued.status, queued.steps) == ("done", 3), "not as it was queued"

        assert weights(download(page, page.locator(f"#download-{saved}")))
        press(page, "Go on")
        page.wait_for_url(lambda url: running.id not in url)
        resumed = next(event for event in runs(recipe)[0].events() if event.kind == "step")
        assert (resumed.step, resumed.steps) == (saved + 1, 100000)
        expect(page.locator("#preview-20")).to_be_attached()
        press(page, "Stop and save")
        expect_status(page, "stopped")
        assert not first.errors + second.errors and first.hosts | second.hosts == {"127.0.0.1"}
        assert app.token not in "".join(app.stop())


def test_results_are_tried_published_compared_and_taken_back(window, filled):
    """The runs are made outside the app."""
    filled.set(train={"steps": 4, "save_every": 2}, evaluate={"prompts": ["a red star"]})
    filled.set(export={"checkpoint": "last", "formats": ["kohya"]})
    filled.run(method={"rank": 2})
    published = filled.run().exports["kohya"]
    with open(published, "rb") as file:
        original = file.read()
    filled.stop_at(1, seed=1)
    filled.write()
    page = window.open("/results", recipe=filled.file)
    expect(page.get_by_text("There is a newer run")).to_be_visible()
    expect(page.locator(".verdict h2")).to_be_visible()
    expect(page.locator(".gallery thead th")).to_contain_text(["Your photos", "Base", "Step 2", "Step 4"])
    expect_pictures(page)
    expect_finish(page)
    latest = page.get_by_role("link", name="Download test.safetensors")
    assert download(page, latest) == original

    page.get_by_label("Prompt", exact=True).fill("a blue square")
    page.get_by_label("Strength").fill("0.5")
    press(page, "Generate")
    expect(page.locator("#tried figcaption")).to_contain_text("strength 0.5")
    expect_pictures(page)
    assert len(list(filled.root.glob("samples/*.png"))) == 1

    early = download(page, page.locator("#download-2"))
    press(page, "Publish step 2")
    expect_status(page, "done")
    expect(page.locator("#stages li", has_text="train")).to_contain_text("cached")
    follow(page, "See the results")
    expect(page.get_by_text("Earlier pictures")).to_be_visible()
    assert weights(download(page, latest)) == weights(early) != weights(original)
    press(page, "Go back to version 2")
    expect(page.get_by_role("button", name="Go to version 3")).to_be_visible()
    with open(published, "rb") as file:
        assert file.read() == original

    follow(page, "Runs")
    expect(page.locator("#ended")).to_contain_text("rank 2 → default")
    for number in (2, 3):
        page.get_by_role("checkbox").nth(number).check()
    press(page, "Compare the ticked runs")
    expect(page.get_by_role("row", name="method.rank")).to_contain_text("16")
    expect_pictures(page)
    expect_finish(page)


def test_a_failed_run_says_why_and_offers_to_do_without_its_stage(window, project):
    project.add_image("bare.png", 0)
    recipe = project.write(autocaption={"model": "nobody/captioner"}, dataset={"caption": "a star"})
    page = window.open("/dataset", recipe=project.file)
    press(page, "Train")
    expect(page.locator("h1 .badge")).to_have_text("failed")
    expect(page.get_by_role("alert")).to_contain_text("nobody/captioner")
    expect_finish(page)
    press(page, "Do without generating captions")
    expect(page.get_by_text("Trained with the grey text")).to_be_visible()
    assert "autocaption" not in recipe.read_text()
