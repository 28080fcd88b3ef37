import captioners
import pytest
from browser_app import drop, expect_finish, expect_pictures, follow, png, press, zipped
from playwright.sync_api import expect

from safelight.configs import load_recipe

pytestmark = pytest.mark.slow


def open_grid(window, project, **changes):
    project.write(**changes)
    page = window.open("/dataset", recipe=project.file)
    expect(page.locator(".card, .empty").first).to_be_visible()
    return page


def caption_of(page, name):
    return page.get_by_label(f"Caption of {name}", exact=True)


def test_photos_are_added_filtered_and_left_out(window, project, tmp_path):
    project.set(dataset={"caption": "a star"})
    page = open_grid(window, project)
    expect(page.get_by_text("No images yet")).to_be_visible()
    archive = zipped({"set/c.png": png(3), "set/c.txt": "from the zip", "set/notes.pdf": "no image"})
    drop(page, {"a.png": png(1), "a.txt": b"dropped", "b.png": png(2, (64, 256)), "more.zip": archive})
    expect(page.locator("#notice")).to_contain_text("Added 3 images and 2 captions")
    expect(page.locator("#notice")).to_contain_text("notes.pdf")
    expect(page.locator(".card")).to_have_count(3)
    (tmp_path / "phone/inner").mkdir(parents=True)
    (tmp_path / "phone/inner/twin.png").write_bytes(png(1, (80, 80)))
    (tmp_path / "phone/a.png").write_bytes(png(4))
    page.locator("input[name=folder]").set_input_files(tmp_path / "phone")
    expect(page.locator(".card")).to_have_count(5)
    assert (project.data / "a.png").read_bytes() == png(1)
    assert (project.data / "a (2).png").read_bytes() == png(4)
    expect(caption_of(page, "set/c.png")).to_have_value("from the zip")
    expect_pictures(page)
    expect_finish(page)

    buckets = {item["path"]: item["bucket"] for item in project.inspect()["items"]}
    shown = page.get_by_alt_text("b.png").evaluate("image => image.naturalWidth / image.naturalHeight")
    assert shown == pytest.approx(buckets["b.png"][0] / buckets["b.png"][1], abs=0.02) and shown < 0.6

    follow(page, "Duplicates 2")
    expect(page.locator(".path")).to_contain_text(["a.png", "inner/twin.png"])
    press(page, "Leave out inner/twin.png")
    expect(page.get_by_role("button", name="Put back")).to_be_visible()
    assert load_recipe(project.root / "recipe.toml").datasets[0].exclude == ("./inner/twin.png",)
    assert (project.data / "inner/twin.png").exists()
    follow(page, "Dataset")
    follow(page, "Left out 1")
    expect_pictures(page)
    press(page, "Put back inner/twin.png")
    expect(page.get_by_role("button", name="Leave out")).to_be_visible()
    follow(page, "Dataset")
    expect(page.locator(".card")).to_have_count(5)
    page.get_by_label("Search captions and names").fill("THE ZIP")
    page.keyboard.press("Enter")
    expect(page.locator(".card")).to_have_count(1)


def test_captions_are_edited_by_keyboard_and_replaced_with_an_undo(window, filled):
    (filled.data / "02.txt").write_bytes(windows := "a red star, café\r\n".encode("utf-16"))
    (filled.data / "03.txt").write_text("a tired star")
    page = open_grid(window, filled)
    caption_of(page, "00.png").fill("first")
    page.keyboard.press("Enter")
    expect(caption_of(page, "01.png")).to_be_focused()
    page.keyboard.type(" and a slip")
    page.keyboard.press("Escape")
    page.keyboard.press("End")
    page.keyboard.type(", RED")
    page.keyboard.press("Alt+ArrowUp")
    expect(caption_of(page, "00.png")).to_be_focused()
    expect(page.locator(".saved")).to_have_count(2)
    texts = [(filled.data / f"0{n}.txt").read_text() for n in (0, 1)]
    assert texts == ["first\n", "a red star, number 1, RED\n"]

    page.get_by_text("Find and replace in captions").click()
    page.get_by_label("Find", exact=True).fill("red")
    page.get_by_label("Replace with").fill("\\1 blue")
    press(page, "Preview")
    expect(page.locator("#replacement ins")).to_have_count(3)
    assert (filled.data / "02.txt").read_bytes() == windows
    expect_finish(page)
    press(page, "Replace in 2 captions")
    expect(caption_of(page, "02.png")).to_have_value("a \\1 blue star, café")
    assert filled.captions()["03.png"] == "a tired star"
    press(page, "Undo")
    expect(caption_of(page, "02.png")).to_have_value("a red star, café")
    assert (filled.data / "02.txt").read_bytes() == windows

    caption_of(page, "03.png").fill("saved on the way out")
    follow(page, "Runs")
    expect(page.get_by_text("No runs yet")).to_be_visible()
    assert (filled.data / "03.txt").read_text() == "saved on the way out\n"


def test_two_tabs_that_edit_one_caption_lose_neither_text(window, filled):
    first, second = open_grid(window, filled), open_grid(window, filled)
    file = filled.data / "00.txt"

    def type_in(page, text):
        caption_of(page, "00.png").fill(text)
        page.keyboard.press("Enter")

    type_in(first, "of the first tab")
    expect(first.locator(".saved")).to_be_visible()
    type_in(second, "of the second tab")
    expect(second.get_by_role("alert")).to_contain_text("of the first tab")
    expect(caption_of(second, "00.png")).to_have_value("of the second tab")
    assert file.read_text() == "of the first tab\n"
    expect_finish(second)
    press(second, "Keep mine")
    expect(second.locator(".saved")).to_be_visible()
    assert file.read_text() == "of the second tab\n"

    type_in(first, "the first again")
    press(first, "Take that")
    expect(caption_of(first, "00.png")).to_have_value("of the second tab")
    type_in(first, "of the second tab, and more")
    expect(first.locator(".saved")).to_be_visible()
    assert file.read_text() == "of the second tab, and more\n"


def test_captions_are_generated_in_the_queue_and_then_edited(window, project):
    project.add_image("own.png", 0, "its own")
    project.add_image("bare.png", 1, size=(72, 64))
    with captioners.endpoint() as server:
        page = open_grid(window, project, autocaption={"endpoint": server.url})
        expect(page.get_by_role("link", name="No caption 1")).to_be_visible()
        page.get_by_text("Generate captions, check photos").click()
        press(page, "Generate captions")
        expect(caption_of(page, "bare.png")).to_have_value("A picture 72 wide.")
    assert not (project.data / "bare.txt").exists()
    caption_of(page, "bare.png").fill("A better one.")
    page.keyboard.press("Enter")
    expect(page.locator(".saved")).to_be_visible()
    assert (project.data / "bare.txt").read_text() == "A better one.\n"


def test_flags_and_masks_show_and_outlast_an_edited_caption(window, project, tmp_path):
    from fake_worker import FakeWorker, save_stand_ins
    from PIL import Image

    for number in range(8):
        path = project.add_image(f"{number}.png", number, "a photo of a dog")
        with Image.open(path) as image:  # by this pixel the stand-in tells a teapot from a dog
            image.paste((0 if number == 7 else 255, 0, 0), (0, 0, 8, 8))
            image.save(path)
    project.worker = FakeWorker
    project.set(**save_stand_ins(tmp_path))
    project.run(until="mask")
    page = open_grid(window, project)

    def brightness_of_the_right_edge():
        expect_pictures(page)
        return page.get_by_alt_text("0.png").evaluate("""image => {
            const pen = new OffscreenCanvas(8, 1).getContext("2d");
            pen.drawImage(image, 0, 0, 8, 1);
            return pen.getImageData(7, 0, 1, 1).data.slice(0, 3).reduce((a, b) => a + b);
        }""")

    dimmed = brightness_of_the_right_edge()
    follow(page, "Hide masks")
    expect(page.get_by_role("link", name="Show masks")).to_be_visible()
    assert dimmed < 0.7 * brightness_of_the_right_edge()
    (project.data / "0.txt").write_text("a dog on a sofa")
    page.reload()
    expect(page.get_by_text("missing for what is new or changed")).to_be_visible()
    expect(page.get_by_role("link", name="Masked 7")).to_be_visible()
    follow(page, "Strangers 1")
    expect(page.locator(".card")).to_have_count(1)
    expect(page.locator(".reason").first).to_contain_text("teapot")
    expect_finish(page)
