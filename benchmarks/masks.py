"""Generated masks: a sheet of them on real photos, and whether they keep a background from being learned.

    python benchmarks/masks.py sheet DREAMBOOTH/dataset --out masks.png
    python benchmarks/masks.py background

The sheet has the first two photos of each subject that `curation.py` reports on, with blue outside the mask.
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import _support  # noqa: F401
import numpy as np
import torch
from curation import subjects_of
from PIL import Image
from project import Project

from safelight.configs.data import Automask
from safelight.data.curation import masks, outlines
from safelight.data.grids import image_grid
from safelight.data.images import decode_image
from safelight.demo import subject, world
from safelight.models.scorers import find_scorer
from safelight.store.results import Store
from safelight.trainer.encoding.masking import PatchEncoder, Segmenter, outline_of

BACKGROUND, PROMPT = "brown", "a photo of a sks star"


def _folder(location, setting):
    with tempfile.TemporaryDirectory() as scratch:
        found = find_scorer(location, setting, Store(scratch).digests, mock.Mock())
    if found.missing:
        raise SystemExit(found.missing)
    return found.folder


def _picture(path):
    (image := decode_image(path.read_bytes(), "#ffffff")).thumbnail((1024, 1024), Image.Resampling.LANCZOS)
    return image


def sheet(args):
    segmenter = Segmenter(_folder(args.model, "automask.model"), torch.device("cpu"))
    encoder = PatchEncoder(_folder(args.subject_model, "automask.subject_model"), torch.device("cpu"))
    cells, labels = [], []
    for folder in list(subjects_of(args.dataset))[1::2]:
        images = list(map(_picture, sorted(folder.glob("*.jpg"))))
        tokens = list(encoder.tokens(images))
        for index, image in enumerate(images[:2]):
            features = {"tokens": tokens[index], "embedding": segmenter.embeddings([image])[0]}
            try:
                outline = outline_of(segmenter, features, tokens[:index] + tokens[index + 1 :], image.size)
                weights = masks.loss_weights(masks.mask_blob(masks.outline_png(outline), 0))[..., None] / 255
                pixels = np.asarray(image.resize(outline.shape[::-1]))
                cells.append(
                    (weights * pixels + (1 - weights) * (0.35 * pixels + (0, 0, 130))).astype(np.uint8)
                )
                labels.append(folder.name)
            except outlines.Doubtful:
                cells.append(np.asarray(image))
                labels.append("withheld")
    rows = [slice(start, start + 6) for start in range(0, len(cells), 6)]
    grid = image_grid([cells[row] for row in rows], masks.SIDE, labels=[labels[row] for row in rows])
    Image.fromarray(grid).save(args.out)
    print(f"{labels.count('withheld')} of {len(cells)} withheld")


def _readings(project, **changes):
    """Of the samples whose prompt names no background, and of those whose prompt names another."""
    outcome = project.run("evaluate", **changes).outcome
    files = sorted(Path(outcome.files["grid"]).parent.glob(f"step-{outcome.evaluation.checkpoint}/*.png"))
    read = [(path.name.startswith("0-"), subject.read_image(Image.open(path))) for path in files]
    return [each for is_plain, each in read if is_plain], [each for is_plain, each in read if not is_plain]


def background(args):
    with tempfile.TemporaryDirectory() as scratch:
        project, rng = Project(Path(scratch)), random.Random(0)
        for index in range(args.pictures):
            while (scene := world.random_scene(rng)).size != "large":
                pass
            scene = replace(scene, shape="star", color="orange", core="blue", background=BACKGROUND)
            subject.as_image(world.draw([scene])[0]).save(project.data / f"{index}.png")
        elsewhere = [f"{PROMPT} on a {name} background" for name in world.BACKGROUNDS if name != BACKGROUND]
        project.set(
            dataset={"caption": PROMPT},
            buckets={"resolution": 128},
            method={"rank": 8},
            train={
                "steps": args.steps,
                "save_every": args.steps,
                "batch_size": 4,
                "learning_rate": 2e-3,
                "timestep_bias": 2,
            },
            evaluate={"prompts": [PROMPT, *elsewhere], "seeds": list(range(args.samples)), "steps": None},
        )
        models = {"model": args.model, "subject_model": args.subject_model}
        for seed in args.seeds:
            for name, automask in (
                ("no masks", None),
                ("masks", models),
                ("masks, background 0", models | {"background": 0}),
            ):
                plain, placed = _readings(project, seed=seed, automask=automask)
                counts = [sum(each.background == BACKGROUND for each in own) for own in (plain, placed)]
                print(
                    f"seed {seed}, {name}: {BACKGROUND} in {counts[0]} of {len(plain)} that name "
                    f"no background and {counts[1]} of {len(placed)} that name another; the subject in "
                    f"{sum(map(subject.is_subject, plain + placed))} of {len(plain + placed)}",
                    flush=True,
                )
        print(project.run("mask", automask=models)["mask"].details)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=Automask().model)
    parser.add_argument("--subject-model", default=Automask().subject_model)
    commands = parser.add_subparsers(required=True)
    (of_sheet := commands.add_parser("sheet")).set_defaults(work=sheet)
    of_sheet.add_argument("dataset", type=Path)
    of_sheet.add_argument("--out", default="masks.png")
    (of_background := commands.add_parser("background")).set_defaults(work=background)
    of_background.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    of_background.add_argument("--steps", type=int, default=300)
    of_background.add_argument("--pictures", type=int, default=8)
    of_background.add_argument("--samples", type=int, default=10, help="for each prompt")
    args = parser.parse_args()
    args.work(args)


if __name__ == "__main__":
    main()
