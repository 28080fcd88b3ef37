"""What a run or a plan ends with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

STOPPED = "stopped"
"""The reason of a stage that was interrupted."""


@dataclass(frozen=True)
class StageReport:
    name: str
    state: str
    """`ran`, `cached`, `skipped` or `failed`; in a plan, `pending` for `ran`."""
    key: str | None = None
    """None if it is skipped, or if a plan cannot know it yet."""
    reason: str = ""
    computed: int = 0
    reused: int = 0
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def bytes_to_write(self) -> int:
        """In a plan: about how much it would add to the store."""
        return self.details.get("bytes", 0)


@dataclass(frozen=True)
class GateReport:
    name: str
    state: str
    """`passed`, `inconclusive` or `failed`."""
    message: str


@dataclass(frozen=True)
class Suspect:
    """An image that does not fit its caption."""

    path: str
    dataset: int
    caption: str
    excess: float
    """By what share the base model's loss is higher with the caption than with none."""


@dataclass(frozen=True)
class Conclusion:
    """What a run has come to, in the words that the terminal and the report show."""

    headline: str
    evidence: list[str]
    next_step: str
    """What `command` is for."""
    command: str
    """For a shell. It has `RECIPE` in the place of a recipe that was not given as a file."""
    change: str | None = None
    """If the next step is another setting: that, as in `train.steps=600`."""

    @property
    def next_step_by_command(self) -> str:
        """A later run without the override would publish the earlier result again."""
        once = " Do that in the recipe, as this command does it for one run only."
        return self.next_step + once if self.change else self.next_step


@dataclass(frozen=True)
class Evaluation:
    """Whether the run learned, and which checkpoint to keep."""

    verdict: str
    """`learned`, `inconclusive` or `none`."""
    message: str
    checkpoint: int
    """The step that is judged and exported."""
    rule: str
    recommended: int
    gates: list[GateReport]
    scores: dict[str, dict[str, float]]
    """The scores by model (`base`, `step-N`), then by score."""
    missing: dict[str, str]
    """Why each absent score is missing."""
    held_out: bool = False
    """Whether `validation_loss` is of held-out images. Otherwise it is of training images."""
    best: int | None = None
    """The step that `export.checkpoint = "best"` takes."""
    quality: str = ""
    """Of `checkpoint`: `undertrained`, `good`, `overtrained` or `burnt`. Too early to tell is the first."""
    advice: str = ""
    """Why, and which setting to change. `conclusion` has that and more."""
    suspects: list[Suspect] = field(default_factory=list)
    """The worst first."""
    samples: dict[str, int] = field(default_factory=dict)
    """By model, how many samples its scores are of. With `evaluate.adaptive` some have fewer."""
    conclusion: Conclusion | None = None

    @property
    def failed_gates(self) -> list[GateReport]:
        return [gate for gate in self.gates if gate.state == "failed"]


@dataclass
class Outcome:
    """What a run did, and where its files are."""

    status: str = "failed"
    stages: list[StageReport] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)
    """The location of each format."""
    files: dict[str, str] = field(default_factory=dict)
    """Other things to look at, such as the grid of samples."""
    notes: list[str] = field(default_factory=list)
    evaluation: Evaluation | None = None
    version: int | None = None
    """The number of the version that `exports` are."""
    published: bool = False
    """Whether this run made that version."""
    timeline: dict[str, float] = field(default_factory=dict)
    """The run's seconds by activity, such as `start-up`, `loading` and `steps`."""
    downloads: list[str] = field(default_factory=list)
    """In a plan: the models that the run would fetch from the hub."""
