"""The scan stage."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator
from typing import Any

import pyarrow as pa

from ...configs.errors import UserError
from ...configs.recipe import Recipe
from ...data.captions import mentions
from ...data.dataset import triggered_captions
from ...data.examining import Examiner, Learnt
from ...data.scan import Scanner, ScanResult, refuse_unusable, scan_rules, sources_of
from ...store.forgotten import forgotten_images
from ...store.keys import changes
from ...store.results import Draft, Result
from ...store.tables import table_bytes, table_from
from ...trainer.protocol.messages import Receiver
from ..engine.stage import Stage, Work
from ..workers.process import WorkerProcess
from ..workers.shards import Shard

_NOTED = 8


def problem_line(problem: dict[str, Any]) -> str:
    return f"{problem['path']} {problem['message']}{' (skipped)' if problem['skipped'] else ''}"


def problem_notes(problems: list[dict[str, Any]], total: int) -> list[str]:
    """Notes on the first few of `total` problems."""
    notes = [problem_line(problem) for problem in problems[:_NOTED]]
    if total > _NOTED:
        notes.append(f"and {total - _NOTED:,} more; `safelight inspect` lists them all")
    return notes


def check_tokens(recipe: Recipe, items: Callable[[], pa.Table]) -> None:
    for token in recipe.method.tokens:
        if not any(mentions(caption, token.token) for caption in triggered_captions(items(), recipe)):
            raise UserError(
                f"method.tokens: no caption has {token.token} in it, so it would learn nothing. "
                f'Put it in the captions, or set captions.trigger = "{token.token}".'
            )


class _ScanShard(Shard):
    def __init__(
        self,
        recipe: Recipe,
        class_images: str | None,
        index: int,
        forgotten: Collection[str],
        listed: pa.Table,
    ) -> None:
        self.recipe, self.size, self._forgotten = recipe, len(listed), forgotten
        self._class_images, self._index = class_images, index
        self._listed = table_bytes(listed)  # a slice would travel with all of its table

    def run(self, worker: WorkerProcess, listener: Receiver, *, is_retry: bool = False) -> list[Learnt]:
        source = sources_of(self.recipe, self._class_images)[self._index]
        examiner = Examiner(source, self.recipe.scan.max_pixels, self._forgotten)
        return [each for learnt in examiner.examine(table_from(self._listed)) for each in learnt]


class ScanStage(Stage):
    name = task = "scan"
    reads = ("priors",)
    _scanned: ScanResult | None = None

    def list_files(self, *, compare_all: bool = False) -> None:
        """Find the summary, which takes a scan only if the listings have changed."""
        self._sources = self.context.sources()
        self._scanner = Scanner(
            self.recipe,
            self._sources,
            self.store,
            force=bool(self.context.min_generation),
            compare_all=compare_all,
        )
        self.summary = self._scanner.unchanged_summary() or self.scan().summary

    def scan(self) -> ScanResult:
        is_on_ray = self.recipe.cluster.uses_ray and not self.context.session.planning
        self._scanned = self._scanned or self._scanner.scan(
            self.context.progress, self._in_shards if is_on_ray else None
        )
        return self._scanned

    def _in_shards(self, index: int, listed: pa.Table) -> Generator[list[Learnt], None, None]:
        context, size = self.context, self.recipe.cluster.shard_items
        place = self.recipe, context.class_images, index, forgotten_images(self.store)
        shards = (_ScanShard(*place, listed.slice(start, size)) for start in range(0, len(listed), size))
        return context.session.run_shards(shards, len(listed), context.session.worker, lambda _: None)

    def findings(self) -> list[str]:
        """What the datasets hold that is not used, or not as it stands."""
        datasets = zip(self._sources, self.summary["datasets"], strict=True)
        notes = [
            f"{source.setting}: {note}" for source, found in datasets for note in found["notes"].values()
        ]
        return notes + self.summary["notes"]

    def check_data(self) -> None:
        """Judged on every run, since the settings that it depends on are in no key."""
        refuse_unusable(self.summary, self._sources, self.recipe)
        check_tokens(self.recipe, lambda: self.scan().items)

    def prepare(self) -> None:
        self.list_files()
        for note in self.findings():
            self.context.note(note)
        self.check_data()
        self.context.session.journal.record.memos = list(self._scanner.memos)

    def inputs(self) -> dict[str, Any]:
        return {name: self.summary[name] for name in ("rules", "files", "images", "captions")}

    def changes_since(self, result: Result) -> list[str]:
        """Not the files themselves: their digests are checked whenever one is read."""
        summary = self.context.summary
        now = {
            **scan_rules(self.recipe),
            "datasets": len(self.context.sources()),
            "forgotten": len(forgotten_images(self.store)),
        }
        now["trigger word"] = summary.get("trigger") and self.recipe.captions.trigger
        return changes(
            {
                **summary["rules"],
                "trigger word": summary.get("trigger"),
                "datasets": len(summary["datasets"]),
                "forgotten": summary.get("forgotten", 0),
            },
            now,
        )

    def estimate(self) -> Work:
        scan = self.scan()
        layouts = ", ".join(dict.fromkeys(dataset["layout"] for dataset in scan.summary["datasets"]))
        return Work(
            scan.opened, len(scan.items) - scan.opened, f"{len(scan.items):,} items, layout: {layouts}"
        )

    def build(self, draft: Draft) -> Work:
        scan = self.scan()
        (draft.folder / "items.arrow").write_bytes(table_bytes(scan.items))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(scan.problems))
        worst = scan.problems.sort_by([("skipped", "descending")]).slice(0, _NOTED)
        draft.info["notes"] = problem_notes(worst.to_pylist(), len(scan.problems))
        return self.estimate()

    def outputs(self, result: Result | None) -> dict[str, Any]:
        datasets = [
            {n: v for n, v in found.items() if n not in ("why", "notes", "offers")}
            for found in self.summary["datasets"]
        ]
        unsaved = {} if result else {"scan/items": self.scan().items, "scan/problems": self.scan().problems}
        summary = {**self.summary, "datasets": datasets, "notes": [], "scan": self.summary["files"]}
        return {"summary": summary, "unsaved": unsaved}
