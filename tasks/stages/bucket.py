"""The bucket stage."""

from __future__ import annotations

import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...configs.data import Buckets
from ...configs.errors import UserError, counted
from ...data import buckets
from ...models.defaults import default_step
from ...store.keys import digest_lines, key_of
from ...store.results import Draft, Result
from ...store.tables import rows_of, table_bytes
from ..engine.context import StageContext
from ..engine.stage import Stage, Work
from .scan import problem_notes


def bucket_problems(context: StageContext, problems: pa.Table) -> list[dict[str, Any]]:
    """The bucketing knows images by their digests; here they get their names back."""
    items = context.items().select(["dataset", "path", "image"])
    named = items.join(problems, "image", join_type="inner")
    return named.drop_columns("image").sort_by([("skipped", "descending"), ("path", "ascending")]).to_pylist()


def _notes(context: StageContext, problems: pa.Table) -> list[str]:
    named = bucket_problems(context, problems)
    return problem_notes(named, len(named))


def _own_crops(context: StageContext) -> dict[str, buckets.Box]:
    datasets = context.recipe.datasets
    return buckets.own_crops(context.items(), datasets) if any(d.crops for d in datasets) else {}


def bucketing_of(context: StageContext) -> buckets.Bucketing:
    return buckets.assign_buckets(context.items(), context.recipe.buckets, _own_crops(context))


def bucket_inputs(context: StageContext) -> dict[str, Any]:
    settings = context.recipe.buckets.keyed("interpolation", "flip", "background")
    settings |= {"crops": key_of(crops)} if (crops := _own_crops(context)) else {}
    return {"version": buckets.VERSION, "images": context.summary["images"], **settings}


def geometry_inputs(context: StageContext) -> dict[str, Any]:
    """Like `bucket_inputs`, but naming the settings' effect: those that move no crop give one key."""
    spelled = bucket_inputs(context)
    if "geometry" not in context.summary:  # the result is from release 0.1
        return spelled
    return {name: spelled[name] for name in ("version", "images", "resolution")} | context.summary["geometry"]


class BucketStage(Stage):
    name = task = "bucket"
    reads = ("scan",)

    def prepare(self) -> None:
        """Bucketing needs no weights."""

    @functools.cached_property
    def _bucketing(self) -> buckets.Bucketing:
        return bucketing_of(self.context)

    def _geometry(self) -> dict[str, Any]:
        """The default settings, and a digest of the crops if those settings would give others."""
        own = self.recipe.buckets
        default = Buckets(resolution=own.size, step=default_step(own.size))
        if own.keyed("interpolation", "flip", "background") == default.keyed() and not _own_crops(
            self.context
        ):
            return {"step": default.step}
        views = self._bucketing.views
        if views.equals(buckets.assign_buckets(self.context.items(), default).views):
            return {"step": default.step}
        crops = map(str, rows_of(views, tuple(views.column_names)))
        return {"step": default.step, "crops": digest_lines(crops)}

    def inputs(self) -> dict[str, Any]:
        return bucket_inputs(self.context)

    def estimate(self) -> Work:
        views = self._bucketing.views
        if not len(views):
            raise UserError(
                "datasets: no image fits a bucket.\n  "
                + "\n  ".join(_notes(self.context, self._bucketing.problems))
            )
        sizes = len(views.group_by(["width", "height"]).aggregate([]))
        return Work(pc.count_distinct(views["image"]).as_py(), 0, counted(sizes, "bucket"))

    def build(self, draft: Draft) -> Work:
        work = self.estimate()
        (draft.folder / "views.arrow").write_bytes(table_bytes(self._bucketing.views))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(self._bucketing.problems))
        draft.info.update(problems=len(self._bucketing.problems), geometry=self._geometry())
        return work

    def notes(self, result: Result) -> list[str]:
        """Named anew each time, as a renamed file does not rerun this stage."""
        return (
            _notes(self.context, self.store.table(result, "problems.arrow"))
            if result.info["problems"]
            else []
        )

    def outputs(self, result: Result | None) -> dict[str, Any]:
        tables = {} if result else {f"bucket/{name}": table for name, table in vars(self._bucketing).items()}
        geometry = result.info.get("geometry") if result else self._geometry()
        summary = {**self.context.summary, **({"geometry": geometry} if geometry else {})}
        return {"unsaved": {**self.context.upstream.unsaved, **tables}, "summary": summary}
