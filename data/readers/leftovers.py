"""What other trainers leave among the images: masks, controls, samples, caches and class images."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict

from ...configs.errors import some
from .folders import REPEATS, caption_suffixes
from .source import Source, is_image, split_suffix

LABELS = {"mask": "-masklabel", "control": "-condlabel"}  # OneTrainer's, beside each image
_CACHES = re.compile(r"_controls|_\w+_cache|latent_cache|workspace-cache")
_SAMPLES = re.compile(r"samples?|sample_images")
_COMPANIONS = re.compile(
    r"(masks?|controls?|conditioning)([-_ ]?(imgs?|images?|data))?|(imgs?|images?)[-_ ]masks?"
)
_KOHYA_SIBLINGS = {
    **dict.fromkeys(("reg", "regularization", "regularisation"), "class images"),
    **dict.fromkeys(("model", "models", "output", "log", "logs"), "a trainer's output"),
}


def _stem(name: str) -> str:
    return split_suffix(posixpath.basename(name))[0]


def _kohya_project(source: Source, folders: set[str]) -> dict[str, str]:
    """Of a project of the kohya_ss GUI, the folders beside `img`. The layout then starts inside that."""
    paths = [folder.removeprefix(source.base).split("/") for folder in sorted(folders)]
    siblings = {path[0]: kind for path in paths if (kind := _KOHYA_SIBLINGS.get(path[0].lower()))}
    names = ("img", "image", "images") if siblings else ("img",)
    repeated = [path for path in paths if len(path) > 1 and REPEATS.fullmatch(path[1])]
    if not (own := next((path[0] for path in repeated if path[0].lower() in names), None)):
        return {}
    for top, folder, *_ in repeated:
        if siblings.get(top) == "class images" and ".zip/" not in source.base.lower():
            source.offers.setdefault("prior", {"path": top, "prompt": folder.partition("_")[2] or "a photo"})
    found = {f"{source.base}{top}/": kind for top, kind in siblings.items()}
    source.base += f"{own}/"
    return found


def _working_folders(source: Source, images: list[str], names: list[str]) -> dict[str, str]:
    """A name alone is no proof: `masks` may hold photos of masks."""
    folders = {name[: name.rfind("/") + 1] for name in images}
    found = _kohya_project(source, folders)
    for folder in sorted({f[: end.end()] for f in folders for end in re.finditer("/", f)}):
        word = posixpath.basename(folder[:-1]).lower()
        if _CACHES.fullmatch(word):
            found[folder] = "a trainer's working files"
        elif _SAMPLES.fullmatch(word) and not all(f.startswith(folder) for f in folders):
            if not any(
                n.startswith(folder) and split_suffix(n)[1] in caption_suffixes(source) for n in names
            ):
                found[folder] = "a trainer's samples"
        elif _COMPANIONS.fullmatch(word):
            inside = {_stem(name) for name in images if name.startswith(folder)}
            others = {_stem(name) for name in images if not name.startswith(folder)}
            if 2 * len(inside & others) > len(inside):
                found[folder] = "masks" if "mask" in word else "controls"
                if "mask" in word and ".zip/" not in folder.lower():
                    source.offers["mask folder"] = folder[:-1]
    asked = " ".join(source.dataset.include).lower()
    return {f: kind for f, kind in sorted(found.items()) if posixpath.basename(f[:-1]).lower() not in asked}


def without_leftovers(source: Source, names: list[str]) -> list[str]:
    if source.dataset.include_all:
        return names
    images, left = list(filter(is_image, names)), defaultdict(list)
    folders = _working_folders(source, images, names)
    starts = tuple(folders)
    for name in images:
        if name.startswith(starts):
            left[next(kind for folder, kind in folders.items() if name.startswith(folder))].append(name)
        elif role := next(
            (r for r, end in LABELS.items() if split_suffix(name)[0].lower().endswith(end)), None
        ):
            left[f"{role}s"].append(name)
            source.offers[role] = ""
    for kind, files in left.items():
        role, use = kind[:-1], ""
        if role in source.roots:
            continue
        if role in LABELS:
            use = f" To use them as that, set {source.setting}.{role} to the folder that they are in."
        elif kind == "class images":
            use = " To use them for prior preservation, set prior.path to their folder."
        source.notes[kind] = (
            f"These look like {kind}, and are left out: {some(files, 3)}.{use} "
            f"To train on them, set {source.setting}.include_all = true."
        )
    gone = {name for files in left.values() for name in files}
    return [name for name in names if name not in gone and not name.startswith(starts)]
