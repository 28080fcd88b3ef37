"""Images as cameras and editors leave them."""

import io
import os
import struct
import subprocess
import sys
import time
import unicodedata
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps
from project import picture

from safelight.configs import UserError
from safelight.data import images
from safelight.data.budget import Budget


@pytest.fixture(autouse=True)
def _captioned(project):
    project.set(dataset={"caption": "a thing"})


def stored_under(upright, orientation):
    """The pixels that a camera held that way would store, and the EXIF that says so."""
    exif = Image.Exif()
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    tagged = io.BytesIO()
    upright.save(tagged, "PNG", exif=exif)
    stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(Image.open(tagged))))
    exif[0x0112] = orientation
    return stored, exif


def test_exif_orientations_come_out_upright_with_their_controls_and_masks(project):
    upright, control = picture(0, (96, 32)), picture(1, (96, 32))
    for folder in ("control", "mask"):
        (project.root / folder).mkdir()
    for orientation in range(1, 9):
        stored, exif = stored_under(upright, orientation)
        stored.save(project.data / f"{orientation}.png", exif=exif)
        # One tool leaves its output as the pixels lie, another keeps the EXIF, a third turns it upright.
        turned, _ = stored_under(control, orientation)
        (turned if orientation >= 5 else control).save(project.root / f"control/{orientation}.png")
        turned.save(project.root / f"mask/{orientation}.png", exif=exif)
    project.set(
        dataset={"control": "control", "mask": "mask"},
        method={"kind": "lllite"},
        buckets={"resolution": [96, 32]},
    )
    for role, expected in (("preview", upright), ("control_preview", control)):
        found = project.previews(role)
        assert len(found) == 8
        assert all(np.array_equal(pixels, expected) for pixels in found.values())
    masks = list(project.previews("mask_preview").values())
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
    assert abs(masks[0] - np.asarray(control.getchannel("R").reduce(8))).max() <= 1


@pytest.mark.parametrize("suffix", ["jpg", "tif", "webp", "avif", "heic"])
def test_orientation_is_applied_once_in_every_format(project, suffix):
    pillow_heif.register_heif_opener()
    upright = picture(0, (96, 32))
    stored, exif = stored_under(upright, 6)
    stored.save(
        project.data / f"a.{suffix}",
        exif=exif.tobytes() if suffix != "tif" else exif,
        **({} if suffix == "tif" else {"quality": 95}),
    )
    assert project.inspect()["items"][0]["size"] == [96, 32]
    preview = project.previews(buckets={"resolution": [96, 32]})[f"a.{suffix}"]
    assert abs(preview - np.asarray(upright)).mean() < 8


def test_transparency_shows_the_background_whatever_it_hides(project):
    for name, hidden in (("red.png", (255, 0, 0, 0)), ("blue.png", (0, 0, 255, 0))):
        image = Image.new("RGBA", (128, 128), hidden)
        image.paste((90, 90, 90, 255), (0, 0, 64, 128))
        image.save(project.data / name)
    image.convert("LA").save(project.data / "grey.png")
    palette = Image.fromarray((np.asarray(image)[..., 3] == 0).astype(np.uint8)).convert("P")
    palette.putpalette([90, 90, 90, 0, 255, 0])
    palette.save(project.data / "palette.png", transparency=1)
    found = list(project.previews().values())
    assert len(found) == 4
    assert all(np.array_equal(pixels, found[0]) for pixels in found)
    assert found[0][0, [0, -1]].tolist() == [[90] * 3, [255] * 3]
    assert project.previews(buckets={"background": "#00ff00"})["red.png"][0, -1].tolist() == [0, 255, 0]


def swapped_profile():
    """A real profile that is sRGB in name only: its red and green primaries are exchanged."""
    raw = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return raw.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")


def test_colour_spaces_become_srgb(project):
    red = Image.new("RGB", (64, 64), (255, 0, 0))
    red.convert("CMYK").save(project.data / "cmyk.jpg")
    red.save(project.data / "wide.png", icc_profile=swapped_profile())
    red.save(project.data / "broken.jpg", icc_profile=b"nonsense" * 40)
    red.save(project.data / "moving.gif", save_all=True, append_images=[Image.new("RGB", (64, 64), "blue")])
    found = {name: pixels[9, 9] for name, pixels in project.previews().items()}
    assert abs(found.pop("wide.png") - [0, 255, 0]).max() <= 3
    assert len(found) == 3
    assert all(abs(colour - [255, 0, 0]).max() <= 3 for colour in found.values())
    assert project.problems() == {
        "broken.jpg": "has a broken colour profile and is taken as sRGB",
        "moving.gif": "has several frames; the first is used",
    }


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bit_grey_is_scaled(project, suffix):
    (project.root / "depth").mkdir()
    for folder in ("data", "depth"):
        Image.fromarray(np.full((64, 64), 32768, np.uint16)).save(project.root / folder / f"a.{suffix}")
    project.set(dataset={"control": "depth"}, method={"kind": "lllite"})
    for role in ("preview", "control_preview"):
        assert (project.previews(role)[f"a.{suffix}"] == 128).all()


def test_formats_are_read_by_content(project):
    pillow_heif.register_heif_opener()
    names = ["a.JPG", "b.jpeg", "c.webp", "d.avif", "e.heic", "f.tif"]
    for seed, name in enumerate(names):
        project.add_image(name, seed)
    picture(9).save(project.data / "g.jpg", "PNG")
    found = project.previews()
    assert list(found) == [*names, "g.jpg"]
    assert np.array_equal(found["g.jpg"], picture(9))


def test_a_missing_decoder_names_the_extra(project, monkeypatch):
    pillow_heif.register_heif_opener()
    project.add_image("a.heic", 0)
    monkeypatch.setattr(images, "formats", lambda: ("JPEG", "PNG"))
    assert "safelight[heic]" in project.problems()["a.heic"]


def test_litter_is_ignored(project):
    project.add_image("a.jpg", 0)
    project.add_image(".ipynb_checkpoints/a-checkpoint.jpg", 0)
    for name in (".DS_Store", "._a.jpg", "Thumbs.db", "a.npz", "a_1024x1024_sdxl.npz"):
        (project.data / name).write_bytes(b"\0\5\26\7")
    assert list(project.captions()) == ["a.jpg"]
    assert not project.problems()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids * in a name, and links need a privilege")
def test_awkward_names_and_links(project):
    accent = "café"
    names = [
        "with space.png",
        "a[1].png",
        "{x}*.png",
        "猫.png",
        unicodedata.normalize("NFD", accent) + ".png",
    ]
    for seed, name in enumerate(names[:-1]):
        project.add_image(name, seed, name)
    project.add_image(names[-1], 9)
    (project.data / f"{accent}.txt").write_text("composed")
    project.add_image("../elsewhere/linked.png", 10, "linked")
    project.add_image("../stranger.png", 11)
    for name, target in (("loop", "."), ("self", "self"), ("up", ".."), ("more", "../elsewhere")):
        (project.data / name).symlink_to(target)
    assert project.captions() == {
        **{name: name for name in names[:-1]},
        names[-1]: "composed",
        "more/linked.png": "linked",
    }
    assert project.run("latents").counts("latents") == (6, 0)


def test_a_name_that_is_not_unicode_is_reported(filled):
    try:
        picture(9).save(os.fsdecode(os.fsencode(filled.data) + b"/caf\xe9.png"))
    except (OSError, UnicodeDecodeError):
        pytest.skip("this file system refuses such names")
    assert "rename it" in filled.problems()["caf?.png"]
    assert filled.run("scan")["scan"].state == "ran"


def png_claiming(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


def test_bad_files_are_all_listed_and_skipped_up_to_a_share(project):
    project.add_images(12)
    half = project.add_image("half.jpg", 50, size=(512, 512))
    half.write_bytes(half.read_bytes()[: half.stat().st_size // 2])
    (project.data / "empty.png").touch()
    (project.data / "huge.png").write_bytes(png_claiming(60_000, 60_000))
    stages = project.run("scan")
    assert "half.jpg cannot be decoded" in stages.notes
    assert "empty.png is empty" in stages.notes
    assert "huge.png is 60000×60000, past the limit" in stages.notes
    assert stages.counts("scan") == (12, 0)
    refusal = r"(?s)3 of the 15 items.*scan.max_skipped.*empty.png.*half.jpg.*huge.png"
    with pytest.raises(UserError, match=refusal):
        project.run("scan", scan={"max_skipped": 0.1})


def test_extreme_shapes_follow_the_rule(project):
    for seed, size in enumerate([(500, 50), (1, 1), (4000, 8), (20, 20), (64, 64)]):
        project.add_image("{}x{}.png".format(*size), seed, size=size)
    found = project.inspect()
    assert {item["path"]: item["bucket"] for item in found["items"]} == {
        "20x20.png": [64, 64],
        "64x64.png": [64, 64],
    }
    skipped = {problem["path"]: problem["skipped"] for problem in found["problems"]}
    assert skipped == {"500x50.png": True, "1x1.png": True, "4000x8.png": True, "20x20.png": False}
    assert "4000x8.png (4000×8) has a side under 16 pixels (skipped)" in project.run("bucket").notes


def test_exact_duplicates_are_reported_and_encoded_once(filled):
    filled.add_image("copy.png", 0)
    stages = filled.run("latents")
    assert "copy.png is an exact duplicate of 00.png" in stages.notes
    assert stages.counts("latents") == (4, 0)


def test_a_control_of_another_size_gets_the_same_crop_and_flip(project):
    project.add_image("a.png", 0, size=(90, 64))
    project.add_image("../control/a.jpg", 0, size=(180, 128))
    project.run(
        "text",
        dataset={"control": "control"},
        method={"kind": "lllite"},
        buckets={"flip": True, "single": True},
    )
    context = project.context()
    (example,) = context.dataset
    for flip in (False, True):
        image = context.pixels.of(example, "image", flip).astype(int)
        control = context.pixels.of(example, "control", flip).astype(int)
        assert abs(image - control).mean() < 4 < abs(image - control[:, ::-1]).mean()


def test_a_missing_or_misshapen_control_is_named(filled):
    filled.add_controls()
    (filled.root / "control/00.png").unlink()
    filled.add_image("../control/01.png", 0, size=(64, 32))
    problems = filled.problems(method={"kind": "lllite"})
    assert "has no control of the same name" in problems["00.png"]
    assert "is 64×64, but its control 01.png is 64×32" in problems["01.png"]


def test_alpha_as_a_loss_mask(project):
    image = picture(0).convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 28, 64))
    image.save(project.data / "a.png")
    project.run("text", dataset={"mask": "alpha"})
    assert project.batches(1)[0]["mask"][0, 0, 0].tolist() == [0, 0, 0, 0.5, 1, 1, 1, 1]


def test_an_import_leaves_pillows_limit_and_warnings_alone():
    script = (
        "import warnings; from PIL import Image; limit = Image.MAX_IMAGE_PIXELS;"
        "import safelight.flows.execution;"
        "print(Image.MAX_IMAGE_PIXELS == limit, 'PIL' in str(warnings.filters))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", script]).split() == [b"True", b"False"]


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP", "GIF"])
def test_the_recipes_limit_replaces_pillows_only_for_our_own_decoding(form, monkeypatch):
    buffer = io.BytesIO()
    picture(0).save(buffer, form)
    data = buffer.getvalue()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert images.probe(data, 64 * 64)[:2] == (64, 64)
    assert images.fitted(np.asarray(images.decode_image(data, "#ffffff")), (32, 32)).shape == (32, 32, 3)
    with pytest.raises(images.BadImage, match=r"scan\.max_pixels"):
        images.probe(data, 64 * 64 - 1)
    with images._opened(data), ThreadPoolExecutor(1) as users_thread:
        assert isinstance(users_thread.submit(Image.open, buffer).exception(), Image.DecompressionBombError)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(buffer)


def test_a_scan_decodes_only_so_many_bytes_at_once(project, monkeypatch):
    project.add_images(12)
    inside, most, load = [], [0], images._load

    def counting(image):
        inside.append(image)
        most.append(len(inside))
        time.sleep(0.02)
        load(image)
        inside.pop()

    monkeypatch.setattr(images, "_load", counting)
    monkeypatch.setattr(images, "_PROBING", Budget(2 * 4 * 64**2))
    assert len(project.scanned().items()) == 12
    assert max(most) <= 2
