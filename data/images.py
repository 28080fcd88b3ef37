"""Decoding images to upright sRGB, and cropping them to a bucket."""

from __future__ import annotations

import base64
import contextlib
import functools
import io
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from .budget import Budget
from .duplicates import signature_of

VERSION = 1  # of the decoding rules; raise it when they give other pixels
SUFFIXES = frozenset("jpg jpeg jpe jfif png apng webp avif heic heif tif tiff bmp gif jxl".split())

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, and not the file itself; run `git lfs pull` in the repository"
_HASHED_SIDE = 128
# In bytes of decoded pixels. A scan decodes JPEGs small; the caches need the whole of a dozen photos at once.
_PROBING, _DECODING = Budget(128 * 2**20), Budget(768 * 2**20)
_PIXEL_BYTES = 4

_is_decoding = ContextVar("is_decoding", default=False)

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FILTERS = {
    "lanczos": Image.Resampling.LANCZOS,
    "bicubic": Image.Resampling.BICUBIC,
    "bilinear": Image.Resampling.BILINEAR,
    "area": Image.Resampling.BOX,
    "nearest": Image.Resampling.NEAREST,
}


class BadImage(ValueError):
    """Its message goes on from the file's name: "is empty"."""


class ImageInfo(NamedTuple):
    width: int
    """The width once the image is upright."""
    height: int
    orientation: int
    warning: str | None
    signature: bytes
    """What near-duplicates are found by."""


class Geometry(NamedTuple):
    """An upright image is resized, then cropped at (left, top) to the bucket's width and height."""

    resized_width: int
    resized_height: int
    left: int
    top: int
    width: int
    height: int


@functools.cache
def formats() -> tuple[str, ...]:
    """What may be decoded. Pillow knows more, and some of those start other programs."""
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(
        name for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF") if name in Image.OPEN
    )


@functools.cache
def _make_pixel_limit_local() -> None:
    """Pillow has one limit for all threads, and none for a call. So its check skips our decoding."""
    check = Image._decompression_bomb_check

    def unless_decoding(*arguments: Any, **options: Any) -> None:
        if not _is_decoding.get():
            check(*arguments, **options)

    Image._decompression_bomb_check = unless_decoding


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Lift Pillow's limit on this thread alone. `probe` applies the recipe's limit instead."""
    _make_pixel_limit_local()
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with _without_pillows_limit():
            yield Image.open(io.BytesIO(data), formats=formats())
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp" and data[8:11] in (b"hei", b"hev", b"mif") and "HEIF" not in formats():
            raise BadImage("is HEIC, which needs: pip install 'safelight[heic]'") from None
        if data.startswith(LFS_POINTER):
            raise BadImage(LFS_ADVICE) from None
        if not data:
            raise BadImage("is empty") from None
        raise BadImage("is not an image of a known format; save it as PNG or JPEG") from None
    except (BadImage, MemoryError, Warning):  # the process's faults must not be remembered as the file's
        raise
    except Exception as error:  # decoders raise many kinds on damaged files
        raise BadImage(f"cannot be decoded ({str(error).strip()}); replace or remove it") from None


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):  # broken EXIF; viewers show the pixels as they lie
        return 1
    return value if value in _TURNS else 1


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    flags = ImageCms.Flags.NOCACHE  # threads share the transform
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    if mode != "RGB":
        return transform
    # Most photos carry some copy of sRGB itself. Names cannot tell: "sRGB linear" is not one.
    colours = (np.indices((6, 6, 6)).reshape(3, 1, -1).transpose(1, 2, 0) * 51).astype(np.uint8)
    moved = np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours
    return transform if abs(moved).max() > 1 else None


def _colour_mode(image: Image.Image) -> str:
    if image.mode in ("CMYK", "LAB"):
        return image.mode
    return "L" if image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I") else "RGB"


def _transform(image: Image.Image) -> tuple[ImageCms.ImageCmsTransform | None, str | None]:
    try:
        profile = image.info.get("icc_profile")
        return (_to_srgb(profile, _colour_mode(image)) if profile else None), None
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None, "has a broken colour profile and is taken as sRGB"


def _load(image: Image.Image) -> None:
    """Pillow scales greys of 2 and 4 bits to 8, but not the level that is transparent."""
    tiles, hidden = getattr(image, "tile", ()), image.info.get("transparency")
    top = {"L;2": 3, "L;4": 15}.get(str(tiles[0].args)) if image.format == "PNG" and tiles else None
    image.load()
    if top and isinstance(hidden, int) and hidden <= top:
        image.info["transparency"] = hidden * 255 // top


def probe(data: bytes, max_pixels: int) -> ImageInfo:
    """Decode the whole image once, since a file that is cut short has a sound header."""
    with _opened(data) as image:
        if image.width * image.height > max_pixels:
            raise BadImage(
                f"is {image.width}×{image.height}, past the limit of {max_pixels:,} pixels; "
                "shrink it or raise scan.max_pixels"
            )
        size = image.size
        # Phones put depth maps and thumbnails in further frames of a still picture.
        animated = image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)
        shrunk = image.draft(None, (_HASHED_SIDE, _HASHED_SIDE))
        with _PROBING.taking(image.width * image.height * _PIXEL_BYTES), contextlib.closing(image):
            _load(image)
            orientation = _orientation(image)  # after loading: some decoders turn the image themselves
            width, height = size if shrunk else image.size
            notes = ["has several frames; the first is used" if animated else None, _transform(image)[1]]
            signature = signature_of(
                _over(*_upright(image, None, managed=True, side=_HASHED_SIDE), "#ffffff")
            )
    if orientation >= 5:
        width, height = height, width
    return ImageInfo(width, height, orientation, ", and ".join(filter(None, notes)) or None, signature)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys to white."""
    values = np.asarray(image)
    if image.mode == "F":
        top = next((top for top in (1.0, 255.0) if np.nanmax(values) <= top), 65535.0)
        grey = np.nan_to_num(values) * (255 / top)
    else:
        grey = values / 257
    result = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    if isinstance(hidden := image.info.get("transparency"), int):
        result.putalpha(Image.fromarray(np.where(values == hidden, 0, 255).astype(np.uint8)))
    return result


def _upright(
    image: Image.Image, orientation: int | None, managed: bool, side: int | None = None
) -> tuple[Image.Image, Image.Image | None]:
    """The colours and the alpha of a loaded image; shrunk, if a `side` is all that is needed."""
    turn = _TURNS.get(orientation or _orientation(image))
    transform = _transform(image)[0] if managed else None
    mode = _colour_mode(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bits(image)
    if has_alpha := image.has_transparency_data:
        image = image.convert("RGBA")
    if side and min(image.size) >= 2 * side:
        image = (image.convert(mode) if image.mode in ("1", "P") else image).reduce(min(image.size) // side)
    if turn is not None:
        image = image.transpose(turn)
    alpha = image.getchannel("A") if has_alpha else None
    return (transform.apply(image.convert(mode)) if transform else image.convert("RGB")), alpha


def _decoded(data: bytes, orientation: int | None, managed: bool) -> tuple[Image.Image, Image.Image | None]:
    with _opened(data) as image:
        _load(image)
        return _upright(image, orientation, managed)


def _over(colour: Image.Image, alpha: Image.Image | None, background: str) -> Image.Image:
    if alpha is None:
        return colour
    return Image.composite(colour, Image.new("RGB", colour.size, background), alpha)


def room_to_decode(data: bytes) -> contextlib.AbstractContextManager[None]:
    """For threads, from before they decode an image until they have shrunk it."""
    with _opened(data) as image:
        return _DECODING.taking(len(data) + image.width * image.height * _PIXEL_BYTES)


def decode_image(data: bytes, background: str) -> Image.Image:
    return _over(*_decoded(data, None, managed=True), background)


def decode_map(data: bytes, orientation: int | None = None) -> Image.Image:
    """A control image or a mask. Its values are data, so no colour profile applies; transparent is zero."""
    return _over(*_decoded(data, orientation, managed=False), "#000000")


def decode_alpha(data: bytes) -> Image.Image:
    colour, alpha = _decoded(data, None, managed=False)
    return alpha or Image.new("L", colour.size, 255)


def cover(size: tuple[int, int], width: int, height: int) -> Geometry:
    """Scale to cover `width` × `height`, and crop about the centre."""
    scale = max(width / size[0], height / size[1])
    wide, high = max(width, round(size[0] * scale)), max(height, round(size[1] * scale))
    return Geometry(wide, high, (wide - width) // 2, (high - height) // 2, width, height)


def cropped(image: Image.Image, geometry: Geometry, interpolation: str, flip: bool = False) -> np.ndarray:
    wide, high, left, top, width, height = geometry
    box = left, top, left + width, top + height
    if wide > width and high > height and wide * high > 16 * width * height:
        # An image's own small crop, for which all of it would be enlarged to gigabytes.
        left_, top_, right, bottom = (np.array(box) * (image.size * 2) / ((wide, high) * 2)).tolist()
        pixels = np.asarray(
            image.resize((width, height), _FILTERS[interpolation], (left_, top_, right, bottom))
        )
    else:
        with _without_pillows_limit():
            pixels = np.asarray(image.resize((wide, high), _FILTERS[interpolation]).crop(box))
    return np.array(pixels[:, ::-1] if flip else pixels)


def png_bytes(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def fitted(pixels: np.ndarray, size: tuple[int, int], interpolation: str = "lanczos") -> np.ndarray:
    """Resized to cover `size`, and cropped to it."""
    image = Image.fromarray(pixels)
    return cropped(image, cover(image.size, *size), interpolation)


def thumbnail_jpeg(pixels: np.ndarray, side: int = 320) -> bytes:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def thumbnail_url(pixels: np.ndarray, side: int = 320) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(thumbnail_jpeg(pixels, side)).decode()}"
