"""The bucket stage."""

from __future__ import annotations

from typing import Any

import pyarrow.compute as pc

from ..configs.errors import UserError
from ..data import buckets
from ..store.results import Draft, Result
from ..store.tables import table_bytes
from .run import Run
from .scan import problem_notes
from .stage import Stage, Work


def bucket_problems(run: Run) -> list[dict[str, Any]]:
    """The bucketing knows images by their digests; here they get their names back."""
    items = run.items.select(["dataset", "path", "image"])
    named = items.join(run.bucketing.problems, "image", join_type="inner")
    return named.drop_columns("image").sort_by([("skipped", "descending"), ("path", "ascending")]).to_pylist()


def _notes(run: Run) -> list[str]:
    problems = bucket_problems(run)
    return problem_notes(problems, len(problems))


def bucket_inputs(run: Run) -> dict[str, Any]:
    settings = run.recipe.buckets.keyed("interpolation", "flip", "background")
    return {"version": buckets.VERSION, "images": run.summary["images"], **settings}


class BucketStage(Stage):
    name = "bucket"
    after = ("scan",)

    def inputs(self) -> dict[str, Any]:
        return bucket_inputs(self.run)

    def outlook(self) -> Work:
        views = self.run.bucketing.views
        if not len(views):
            raise UserError("datasets: no image fits a bucket.\n  " + "\n  ".join(_notes(self.run)))
        sizes = len(views.group_by(["width", "height"]).aggregate([]))
        return Work(pc.count_distinct(views["image"]).as_py(), 0, f"{sizes} bucket{'s' * (sizes != 1)}")

    def build(self, draft: Draft) -> Work:
        work = self.outlook()
        (draft.folder / "views.arrow").write_bytes(table_bytes(self.run.bucketing.views))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(self.run.bucketing.problems))
        draft.info["problems"] = len(self.run.bucketing.problems)
        return work

    def review(self, result: Result) -> None:
        if result.info["problems"]:  # named anew each time, as a renamed file does not rerun this stage
            for note in _notes(self.run):
                self.run.note(note)
