"""Near-duplicates, an image's own crop, and the page that shows both."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFilter

from safelight.api import inspect
from safelight.configs import UserError
from safelight.data.duplicates import Signature, near_duplicates
from safelight.data.images import decode_image, probe
from safelight.store.tables import table_from, table_of
from safelight.tasks.forget import forget


def photo(seed, size=(320, 240)):
    """With detail at several scales, as a photograph has."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (3, 9, 40)]
    return Image.blend(Image.blend(*layers[:2], 0.4), layers[2], 0.15).filter(ImageFilter.SMOOTH)


def signature(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return probe(buffer.getvalue(), 10**8).signature


def test_copies_are_grouped_and_other_pictures_are_not():
    exif, signatures = Image.Exif(), {}
    exif[274] = 6
    for seed in range(12):
        image = photo(seed)
        signatures[f"{seed} original"] = signature(image)
        signatures[f"{seed} small"] = signature(image.resize((120, 90)), "JPEG", quality=60)
        signatures[f"{seed} large"] = signature(image.resize((1280, 960)), "WEBP")
        signatures[f"{seed} on its side"] = signature(image.rotate(90, expand=True), "JPEG", exif=exif)
    signatures["grey"] = signature(photo(0).convert("L"))
    groups = near_duplicates(table_of(Signature, signatures.items()))
    assert sorted([name.split()[0] for name in group] for group in groups) == sorted(
        [str(s)] * 4 for s in range(12)
    )


def test_the_index_finds_what_comparing_all_pairs_does():
    rng = np.random.default_rng(0)
    bits = np.repeat(rng.integers(0, 2, (400, 64), np.uint8), 2, axis=0)
    for row in bits[1::2]:
        row[rng.choice(64, rng.integers(0, 10), replace=False)] ^= 1
    signatures = {str(n): np.packbits(row).tobytes() + bytes(48) for n, row in enumerate(bits)}
    near = np.argwhere(np.triu((bits[:, None] != bits).sum(2) <= 6, 1))
    assert sorted(near_duplicates(table_of(Signature, signatures.items()))) == sorted(
        [str(a), str(b)] for a, b in near
    )


@pytest.fixture
def copies(fake):
    for seed in range(12):
        photo(seed).save(fake.data / f"p{seed}.png")
        photo(seed).resize((160, 120)).save(fake.data / f"p{seed}.jpg")
    fake.set(dataset={"caption": "x"}, validation={"share": 0.5})
    return fake


def test_copies_fall_on_one_side_only_if_the_recipe_asks(copies):
    def split_pairs(**changes):
        copies.run("train", **changes)
        dataset = copies.last.dataset()
        held_out = {example.item.path for example in dataset.take(list(np.flatnonzero(dataset.held_out)))}
        return held_out, [s for s in range(12) if (f"p{s}.png" in held_out) != (f"p{s}.jpg" in held_out)]

    before, parted = split_pairs()
    assert parted
    assert "validation.group_duplicates" in "".join(copies.outcome.notes)
    after, parted = split_pairs(validation={"group_duplicates": True})
    assert not parted
    assert set() < after < before
    assert copies.outcome.stages[-3].state == "ran"


def test_forget_takes_an_images_signature_for_good(fake):
    def signatures():
        (memo,) = fake.store.glob("memo/files-*")
        return {row["digest"]: row["signature"] for row in table_from(memo.read_bytes()[32:]).to_pylist()}

    fake.run("scan")
    first, second = fake.last.items()["image"].to_pylist()[:2]
    forget(fake.last.store, [first])
    assert not signatures()[first]
    fake.run("scan", force=["scan"])
    assert (bool(signatures()[first]), bool(signatures()[second])) == (False, True)


@pytest.mark.parametrize("box", [(300, 100, 500, 200), (16, 24, 80, 88), (0, 0, 640, 400)])
def test_an_own_crop_is_what_the_same_part_as_a_file_gives(fake, box):
    photo(0, (640, 400)).save(fake.data / "whole.png")
    photo(0, (640, 400)).crop(box).save(fake.data / "part.png")
    fake.set(dataset={"caption": "x"})
    before = fake.run("train")["train"].key
    fake.set(dataset={"crops": {"whole.png": list(box)}})
    previews = fake.previews()
    assert abs(previews["whole.png"] - previews["part.png"]).mean() < 2
    stages, is_whole = fake.run("train"), box[2] == 640
    assert (stages["train"].key == before, stages.counts("latents")[0]) == (is_whole, int(not is_whole))


def test_a_crop_outside_its_image_or_of_no_image_is_named(filled):
    with pytest.raises(UserError, match=r"crops: .* is not within 00.png, which is 64×64"):
        filled.inspect(dataset={"crops": {"00.png": [0, 0, 65, 64]}})
    assert "name no image: 0.png" in filled.inspect(dataset={"crops": {"0.png": [0, 0, 9, 9]}})["notes"][0]


def test_the_page_marks_copies_cuts_and_enlargements_and_keeps_text_inert(copies):
    copies.add_image("wide.png", 7, "<script>x</script>\u202e", (448, 64))
    copies.add_image("small.png", 8, "x", (32, 32))
    inspect(copies.write(), page=(path := copies.root / "page.html"))
    page = path.read_text("utf-8")
    assert [page.count(mark) for mark in ("<figure ", "near-duplicate, group", "upscaled 2.00×")] == [
        30,
        24,
        1,
    ]
    assert "% cut off</mark>" in page
    assert "&lt;script&gt;x&lt;/script&gt;\\u202e" in page
    with pytest.raises(UserError, match="inside a dataset"):
        inspect(copies.write(), page=copies.data / "page.html")


@pytest.mark.parametrize(("bits", "hidden"), [(2, 1), (2, 3), (4, 15), (4, 5)])
def test_a_shallow_greys_transparent_level_shows_the_background(bits, hidden):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    parts = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, bits, 0, 0, 0, 0),
        b"tRNS": bytes([0, hidden]),
        b"IDAT": zlib.compress(bytes([0, hidden << 8 - bits])),
        b"IEND": b"",
    }
    image = decode_image(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts.items()), "#ff00ff")
    assert np.asarray(image).tolist() == [[[255, 0, 255], [0, 0, 0]]]
