"""Each kind of thing that a store holds, declared once. `gc`, `verify`, `lineage` and `forget` go by this.

A file of a kind that is not here cannot be written.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

ALL_OF = "+"
"""Joins the images that an entry was made from together. They count as one, which goes with any of them."""


class Kept(Enum):
    """How long `gc` leaves it."""

    WHILE_NEEDED = auto()
    """While `liveness.alive` reaches it from a run or a version."""
    WHILE_LIVE = auto()
    """As that, and all of it while any run is live, which has yet to say what it needs."""
    WITH_ITS_SWEEP = auto()
    """For good, unless it is of an old sweep."""
    ALWAYS = auto()


class Holds(Enum):
    """Which images it came from, and so what `forget` does with it."""

    NOTHING = auto()
    """No more than an image's path, digest, size and own caption. It stays."""
    WEIGHTS = auto()
    """What was learnt from the images of its lineage. It stays, and nothing continues from it."""
    SOURCES = auto()
    """An entry names its images, if any. It goes once all of those are forgotten. See `ALL_OF`."""
    VIEWS = auto()
    """An entry is an image's own, or else is kept only if a recorded run shows it to be of another's."""
    SOURCES_OR_RUN = auto()
    """An entry names its image, or else is kept only if a result of a run without the image has read it."""
    ITEMS = auto()
    """The rows of its `items.arrow` and `dropped.arrow`. It goes if one of them is the image."""
    RUN = auto()
    """Whatever its run has seen. It goes unless the run is known to be without the image."""
    SIGNATURES = auto()
    """Rows by digest, in which the image's is blanked."""
    CAPTIONS = auto()
    """A lineage's table, which is written again without the image's caption."""
    ANYTHING = auto()
    """It goes."""


@dataclass(frozen=True)
class Kind:
    holds: Holds = Holds.NOTHING
    kept: Kept = Kept.WHILE_NEEDED
    used_by: tuple[str, ...] = ()
    """For packs: the kinds of result that may point into them, which a rewrite has to relink."""
    is_merged: bool = True
    """For packs: whether `gc` merges them."""


# Results are verified against their manifests, packs against their indexes, and lineages against their names.
KINDS = {
    "results/priors": Kind(),
    "results/scan": Kind(),
    "results/caption": Kind(Holds.ITEMS),
    "results/curate": Kind(Holds.ITEMS),
    "results/mask": Kind(Holds.ITEMS),
    "results/select": Kind(Holds.ITEMS),  # they may have generated captions
    "results/bucket": Kind(),
    "results/latents": Kind(),
    "results/text": Kind(),
    "results/train": Kind(),
    "results/checkpoint": Kind(Holds.WEIGHTS),
    "results/evaluate": Kind(Holds.RUN),
    "results/export": Kind(Holds.WEIGHTS),
    # A new generation of its result would move the class images, which the scan would then read again.
    "packs/priors": Kind(used_by=("priors",), is_merged=False),
    "packs/captions": Kind(Holds.SOURCES, used_by=("caption",)),
    "packs/curate": Kind(Holds.SOURCES, used_by=("curate",)),
    "packs/mask": Kind(Holds.SOURCES, used_by=("mask",)),
    "packs/latents": Kind(Holds.VIEWS, used_by=("latents",)),
    "packs/text": Kind(Holds.SOURCES, used_by=("text",)),
    "packs/prompts": Kind(Holds.SOURCES_OR_RUN),
    "packs/samples": Kind(Holds.SOURCES_OR_RUN, used_by=("evaluate",)),
    "packs/losses": Kind(Holds.SOURCES_OR_RUN, used_by=("evaluate",)),
    "packs/features": Kind(Holds.SOURCES_OR_RUN, used_by=("evaluate",)),
    "runs": Kind(Holds.RUN),  # the report, the outcome and the previews; the record itself stays
    "events": Kind(Holds.RUN),
    "samples": Kind(Holds.RUN),
    "memo": Kind(Holds.SIGNATURES),
    "lineage": Kind(Holds.CAPTIONS, Kept.WHILE_LIVE),
    "scratch": Kind(Holds.ANYTHING, Kept.WHILE_LIVE),
    "leases": Kind(kept=Kept.WHILE_LIVE),
    "promoted": Kind(kept=Kept.WITH_ITS_SWEEP),
    "sweeps": Kind(kept=Kept.WITH_ITS_SWEEP),
    "forgotten.json": Kind(kept=Kept.ALWAYS),
    "store.json": Kind(kept=Kept.ALWAYS),
}


class UndeclaredKind(LookupError):
    pass


def kind_name(name: str) -> str:
    """Of a file or folder in the store. Each training has checkpoints under a name of its own."""
    top, _, rest = name.partition("/")
    return f"{top}/{rest.partition('/')[0].partition('-')[0]}" if top in ("results", "packs") else top


def kind_of(name: str) -> Kind:
    try:
        return KINDS[kind_name(name)]
    except KeyError:
        raise UndeclaredKind(f"{kind_name(name)} is not declared in store/kinds.py") from None


def top_folders(*kept: Kept) -> list[str]:
    return sorted({name.partition("/")[0] for name, kind in KINDS.items() if kind.kept in kept})
