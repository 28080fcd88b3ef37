"""How well the curate stage and the prompt score judge real photos, and what a million vectors cost.

    python benchmarks/curation.py photos DREAMBOOTH/dataset
    python benchmarks/curation.py vectors --images 100000

DreamBooth's dataset (Ruiz et al. 2023, CC BY 4.0) is at github.com/google/dreambooth. Of its subjects in
alphabetical order, the first and every second one set the thresholds. The others are reported.
"""

import argparse
import functools
import multiprocessing
import resource
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import _support  # noqa: F401
import numpy as np
import pyarrow as pa

from safelight.configs import load_recipe
from safelight.configs.data import Curate
from safelight.data.curation.classes import class_prompts, with_article
from safelight.data.curation.findings import MISMATCH, STRANGER, Curator, text_key
from safelight.data.images import decode_image
from safelight.data.items import Item, Problem
from safelight.models.scorers import find_scorer
from safelight.store.keys import digest, key_of
from safelight.store.results import Store
from safelight.store.tables import table_bytes, table_of
from safelight.tasks.engine.context import StageContext
from safelight.tasks.engine.references import Reference
from safelight.tasks.engine.runner import run_stage
from safelight.tasks.engine.session import Session
from safelight.tasks.stages.curate import CurateStage

FORMS = ("a photo of {a}", "a photo of a sks {word}", "sks {word}, close-up, natural light, high quality")


def subjects_of(dataset):
    """By each subject's folder, the class word that the dataset's authors give it."""
    rows = (line.split(",") for line in (dataset / "prompts_and_classes.txt").read_text().splitlines())
    return dict(sorted((dataset / r[0], r[1]) for r in rows if len(r) == 2 and (dataset / r[0]).is_dir()))


class Judge:
    """The stage's own rules, on vectors that are computed once."""

    def __init__(self, model):
        import torch

        from safelight.trainer.encoding.embedder import Embedder

        with tempfile.TemporaryDirectory() as scratch:
            found = find_scorer(model, "curate.model", Store(scratch).digests, mock.Mock())
        if found.missing:
            raise SystemExit(found.missing)
        self._embedder, prompts = Embedder(found.folder, torch.device("cpu")), class_prompts()
        self._classes = np.concatenate(
            [self._embedder.texts(prompts[n : n + 32]) for n in range(0, len(prompts), 32)]
        )
        self.image, self.text = functools.cache(self._image), functools.cache(self._text)

    def _image(self, path):
        (image := decode_image(path.read_bytes(), "#ffffff")).thumbnail((1024, 1024))
        return self._embedder.images([image])[0]

    def _text(self, text):
        return self._embedder.texts([text])[0]

    def __call__(self, paths, captions=None):
        captions, keys = captions or [""] * len(paths), [digest(str(path).encode()) for path in paths]
        known = dict(zip(keys, map(self.image, paths), strict=True))
        known |= {text_key(caption): self.text(caption) for caption in captions}
        columns = {"dataset": [0] * len(keys), "path": keys, "image": keys, "caption": captions}
        items = pa.table(columns | {"is_class": [False] * len(keys)})
        curator = Curator(items, None, lambda wanted: np.stack([known[key] for key in wanted]), self._classes)
        return curator.findings(lambda *_: None)


def judge_half(judge, subjects):
    photos, found = {folder: sorted(folder.glob("*.jpg")) for folder in subjects}, defaultdict(list)
    for folder, word in subjects.items():
        own, others = photos[folder], sorted(set(subjects.values()) - {word})
        for other in subjects.keys() - {folder}:
            kind = "the same" if subjects[other] == word else "another"
            for planted in photos[other]:
                found[f"a stranger of {kind} class is flagged"].append(
                    (len(own), STRANGER) in judge([*own, planted]).flags
                )
            if kind == "another":
                flags = judge([*own, *photos[other]]).flags
                found["a set of two subjects has a stranger"].append(bool(flags))
        for form in FORMS:
            right, *wrong = (form.format(a=with_article(each), word=each) for each in (word, *others))
            flags = judge(own, [right] * len(own)).flags
            found[f"a clean set has a flag: {form}"].append(bool(flags))
            found[f"a right caption is flagged: {form}"] += [
                (row, MISMATCH) in flags for row in range(len(own))
            ]
            for row, caption in ((row, caption) for row in range(len(own)) for caption in wrong):
                flags = judge(own, [caption if n == row else right for n in range(len(own))]).flags
                found[f"a wrong caption is flagged: {form}"].append((row, MISMATCH) in flags)
                cosines = [judge.image(own[row]) @ judge.text(text) for text in (right, caption)]
                found[f"the prompt score prefers the right caption: {form}"].append(cosines[0] > cosines[1])
        found["the class word is right"].append((seen := judge(own).class_words[0]) == word)
        if seen != word:
            print(f"  {folder.name} is called {seen}, and not {word}")
    for name, results in sorted(found.items()):
        print(f"  {name}: {sum(results)} of {len(results)} ({np.mean(results):.1%})")


def photos(args):
    judge, subjects = Judge(args.model), list(subjects_of(args.dataset).items())
    for title, half in (("Set the thresholds", subjects[::2]), ("Reported", subjects[1::2])):
        print(f"{title}:")
        judge_half(judge, dict(half))


def _cached_scan(session, count):
    """A scan of so many captioned images, whose vectors are in the cache. One in 1,000 is a stranger."""
    rng, store = np.random.default_rng(0), session.store
    stage = CurateStage(StageContext.of(session, "curate"))
    stage.prepare()
    classes = np.eye(len(class_prompts()), 768)
    with stage._cache.writer() as writer, store.draft() as draft:
        writer.add(key_of(class_prompts()), {"vector": classes.astype(np.float16)})
        parts = []
        for start in range(0, count, 10_000):
            rows = []
            for n in range(start, min(count, start + 10_000)):
                image, caption = digest(str(n).encode()), f"a photo of a man, number {n}"
                vector = 0.14 * classes[0] + 0.012 * rng.standard_normal(768)
                vector[-1 - (n // 1000 % 300 + 1 if n % 1000 == 0 else 0)] += 0.93
                writer.add(image, {"vector": vector.astype(np.float16)}, image)
                writer.add(text_key(caption), {"vector": classes[0].astype(np.float16)}, image)
                rows.append(
                    Item(
                        0,
                        f"{n}.jpg",
                        image,
                        f"{n}.jpg",
                        512,
                        512,
                        caption,
                        "",
                        "",
                        "",
                        1,
                        "",
                        "",
                        1,
                        1,
                        False,
                    )
                )
            parts.append(table_of(Item, rows))
        (draft.folder / "items.arrow").write_bytes(table_bytes(pa.concat_tables(parts)))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(table_of(Problem, [])))
        return store.publish("scan", "made-up", {}, draft).manifest


def _session(folder):
    settings = {"model": {"source": "miniature:sd15"}, "datasets": [{"path": f"{folder}/data"}]}
    places = {"store": f"{folder}/store", "export": {"to": f"{folder}/out"}}
    session = Session(load_recipe(settings | places | {"curate": {"model": f"{folder}/siglip"}}))
    session.store.create()
    return session


def _prepare(folder, count):
    from fake_worker import save_stand_ins

    save_stand_ins(Path(folder))
    Path(folder, "data").mkdir()
    return _cached_scan(_session(folder), count)


def _compare(folder, manifest):
    session, began = _session(folder), time.perf_counter()
    session.memo[manifest] = session.store.required(manifest)
    scan = Reference(stage="scan", state="ran", lineage={"scan": manifest}, summary={"files": ""})
    with session.running(will_train=False):
        reason = run_stage(session, "curate", [scan]).reason
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{reason}: {time.perf_counter() - began:.1f} s, {peak / 1e9:.2f} GB"


def vectors(args):
    with tempfile.TemporaryDirectory() as folder:
        print(apart(_compare, folder, apart(_prepare, folder, args.images)))


def apart(work, *arguments):
    """In a process of its own, whose peak of memory is the work's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (of_photos := commands.add_parser("photos")).set_defaults(work=photos)
    of_photos.add_argument("dataset", type=Path)
    of_photos.add_argument("--model", default=Curate().model)
    (of_vectors := commands.add_parser("vectors")).set_defaults(work=vectors)
    of_vectors.add_argument("--images", type=int, default=1_000_000)
    args = parser.parse_args()
    args.work(args)


if __name__ == "__main__":
    main()
