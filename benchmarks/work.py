"""The work to a good result: the images that training has put through the denoiser by then.

    python benchmarks/work.py                                   # `init`'s recipe against that of release 0.2
    python benchmarks/work.py --choose "" "method.ema=0.98" masks    # variants of it, on other subjects

A result is good once 16 of 20 pictures from its file, in stock diffusers, have the subject's shape, colour
and core, on the background that the prompt asks for. Only the SD and FLUX miniatures can draw shapes.
Each seed has a subject of its own.
A variant is a list of `--set` settings. It may also have `0.2` for that release's, `masks` for exact masks,
and `init=gaussian` or another of PEFT's ways to start a LoRA.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import _support  # noqa: F401
import diffusers
import peft
import stock
import transformers
from PIL import Image
from project import InProcess

from safelight.api.recipes.init import init
from safelight.configs import Stopped, load_recipe
from safelight.demo import subject, world
from safelight.flows.execution import Execution
from safelight.store.events import Event
from safelight.tasks.engine.session import Session

TO_CHOOSE_ON = [subject.SUBJECT, ("square", "green", "pink")]
TO_REPORT_ON = [("cross", "purple", "yellow"), ("triangle", "cyan", "red"), ("diamond", "yellow", "purple")]
RELEASE = {
    "method": {"kind": "lora", "rank": 16},
    "train": {"batch_size": 4, "learning_rate": 2e-3},
}
_DRAW_SHAPES = ("sd15", "sdxl", "flux")
_SAVED_EVERY, _FIRST_GRADED, _GROWTH = 20, 80, 1.2  # in images; grading costs more than the steps between


def is_good(family: str, file: str, wanted: tuple[str, str, str]) -> bool:
    pipe, misses = stock.load_lora(stock.pipeline(family), file), 0
    prompts = [subject.PROMPT.replace("star", wanted[0]).format(name) for name in world.BACKGROUNDS]
    options = {"width": 128, "height": 128, **(stock.FLUX_GUIDANCE if family == "flux" else {})}
    for first_seed in range(0, 20, len(prompts)):
        readings = map(subject.read_image, stock.draw(pipe, prompts, first_seed=first_seed, **options))
        for background, found in zip(world.BACKGROUNDS, readings, strict=True):
            shape = found.shape if family in _DRAW_SHAPES else wanted[0]
            misses += (shape, found.color, found.core, found.background) != (*wanted, background)
        if misses > 4:
            return False
    return True


def _write_masks(photos: Path, masks: Path) -> None:
    masks.mkdir(exist_ok=True)
    for photo in photos.glob("*.png"):
        mask = subject.read_image(Image.open(photo)).mask
        subject.as_image(mask.float().expand(3, -1, -1).clamp(min=0.1)).save(masks / photo.name)


def work(family: str, seed: int, variant: str, folder: Path, args: argparse.Namespace) -> int | None:
    """None if the most images were not enough."""
    subjects, words = TO_CHOOSE_ON if args.choose else TO_REPORT_ON, variant.split()
    wanted, file = subjects[seed % len(subjects)], folder / "recipe.toml"
    if not file.exists():
        subject.write_pictures(folder / "photos", subject.PROMPT.replace("star", wanted[0]), wanted)
        _write_masks(folder / "photos", folder / "masks")
        init(str(folder / "photos"), f"miniature:{family}", file)
    settings = load_recipe(file).model_dump(mode="json", exclude_unset=True)
    settings |= RELEASE if "0.2" in words else {}
    if "masks" in words:
        settings["datasets"][0]["mask"] = str(folder / "masks")
    start = next((word.removeprefix("init=") for word in words if word.startswith("init=")), True)
    overrides = [word for word in words if "." in word.partition("=")[0] and "=" in word]
    batch_size = load_recipe(settings, overrides).train.batch_size
    settings["train"] = settings["train"] | {"steps": args.most // batch_size, "sample_every": None}
    settings["train"]["save_every"] = _SAVED_EVERY // batch_size
    settings |= {"seed": seed, "check": {"gate": False, "items": 2}, "evaluate": {"prompts": []}}
    graded, found = _FIRST_GRADED / _GROWTH, None

    def grade(event: Event) -> None:
        nonlocal graded, found
        if event.kind == "checkpoint" and not found and event.step * batch_size >= _GROWTH * graded - 1:
            graded = event.step * batch_size
            if is_good(family, event.snapshot, wanted):
                found = graded
                session.worker.stop.set()

    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(Stopped):
        settings |= {"store": f"{scratch}/store", "export": {"to": f"{scratch}/out", "snapshots": True}}
        session = Session(load_recipe(settings, overrides), grade)
        session.worker = InProcess()
        with mock.patch("safelight.trainer.methods.lora.peft", tuners=peft.tuners, wraps=peft) as own:
            own.LoraConfig = functools.partial(peft.LoraConfig, init_lora_weights=start)
            Execution(session, "train").run()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="*", default=["0.2", ""], help="each is compared with the first")
    parser.add_argument("--choose", action="store_true", help="on the subjects that settings are chosen on")
    parser.add_argument("--families", nargs="+", default=["sd15", "sdxl", "anima"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--most", type=int, default=2400, help="images; a run that fails counts as these")
    args = parser.parse_args()
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    runs, first = [(family, seed) for family in args.families for seed in args.seeds], None
    with tempfile.TemporaryDirectory() as scratch:
        for variant in args.variants:
            found = [work(*run, variant, Path(scratch, "{}-{}".format(*run)), args) for run in runs]
            mean = statistics.geometric_mean(images or args.most for images in found)
            first, each = first or mean, " ".join(str(images or f">{args.most}") for images in found)
            print(f"{variant or 'init'}: {each}; mean {mean:.0f}, {first / mean:.2f}× less", flush=True)


if __name__ == "__main__":
    main()
