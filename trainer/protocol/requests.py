"""The worker's protocol: typed requests, and their replies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, TypeAdapter

from ...configs.recipe import Recipe
from ...data.cache_entries import ScannedImage
from ...data.images import Geometry
from ...data.items import Item
from ...models.info import BaseModelInfo
from ...store.results import Result
from .samples import SampleRequest
from .tagged_json import TaggedJson, adapter

Reply = TypeVar("Reply")


class Job(BaseModel, frozen=True):
    """What a request is about: the recipe with its defaults applied, its model, and upstream results."""

    recipe: Recipe
    model: BaseModelInfo
    digests: dict[str, str] = {}
    """The digest of each of the model's components."""
    class_images: str | None = None
    results: dict[str, Result] = {}
    min_generation: str = ""
    """For a forced stage: work from before this generation does not count."""
    borrows_gpu: bool = False
    """Whether it is so brief that a training on the GPU pauses for it."""


class Request(Generic[Reply]):
    """A subclass is a dataclass, is listed in `AnyRequest`, and has a handler in `worker/handlers.py`."""

    @property
    def reply_adapter(self) -> TypeAdapter[Reply]:
        return adapter(get_args(type(self).__orig_bases__[0])[0])  # type: ignore[attr-defined]


@dataclass
class Ping(Request[None]):
    """Answered once the worker has imported its libraries. It needs no job."""


class MachineInfo(NamedTuple):
    device: str
    details: dict[str, str]
    """A sentence each for `torch`, `driver` and `gpu`, and on CUDA for `attention`."""
    fault: str | None
    """Which of those says what to fix."""


@dataclass
class DescribeMachine(Request[MachineInfo]):
    """It needs no job."""


class DeviceInfo(NamedTuple):
    name: str
    gib: float | None
    problem: str | None
    precision: str = "bfloat16"
    """What `train.precision = "auto"` means there, for this model."""
    cache_precision: str = "bfloat16"
    has_bfloat16: bool = True
    quantizations: tuple[str, ...] = ("float8", "nf4")
    """Those that `init` may choose, and that work there."""


@dataclass
class DescribeDevice(Request[DeviceInfo]):
    pass


@dataclass
class CheckDevice(Request[None]):
    will_train: bool
    longest_captions: list[str] | None = None
    """As `FindFit` has them."""


@dataclass
class FindFit(Request[str]):
    """After the GPU's memory has run out: a message with the settings that fit."""

    longest_captions: list[str] | None
    """None if they are not known yet."""


@dataclass
class CaptionImages(Request[list[str]]):
    namespace: str
    entries: dict[str, ScannedImage]
    folder: str


@dataclass
class TagImages(Request[None]):
    namespace: str
    entries: dict[str, ScannedImage]
    folder: str


class LatentEntry(NamedTuple):
    role: str
    item: Item
    geometry: Geometry
    flip: bool


@dataclass
class CacheLatents(Request[None]):
    namespace: str
    entries: dict[str, LatentEntry]


class TextEntry(NamedTuple):
    text: str
    source: str
    """As `PackWriter.add` takes it."""
    images: tuple[LatentEntry, ...] = ()
    """The references that the text encoder sees."""


@dataclass
class CacheText(Request[None]):
    namespace: str
    entries: dict[str, TextEntry]


@dataclass
class EmbedItems(Request[None]):
    """Cache `curate.model`'s vectors of images and captions. None stands for all the class prompts."""

    namespace: str
    entries: dict[str, ScannedImage | TextEntry | None]
    folder: str


@dataclass
class EncodeForMasks(Request[None]):
    """Cache the features that masks are made from."""

    namespace: str
    entries: dict[str, ScannedImage]
    folder: str
    subject_folder: str


class OutlineEntry(NamedTuple):
    image: str
    size: tuple[int, int]
    others: list[str]
    """The digests of the images that it is compared with."""


@dataclass
class OutlineSubjects(Request[None]):
    """Cache each image's outline, from the features that `EncodeForMasks` has cached."""

    namespace: str
    entries: dict[str, OutlineEntry]
    folder: str


@dataclass
class EncodePrompts(Request[None]):
    """Cache the samples' prompts now, so that the text encoders need not take the denoiser's place later."""

    samples: list[SampleRequest]
    namespace: str
    """Of the cache of samples, which has their references' pixels."""


class SampleGroup(NamedTuple):
    """Samples of one model, by their keys: a checkpoint's manifest, or None for the base model."""

    samples: dict[str, SampleRequest]
    checkpoint: str | None


@dataclass
class GenerateSamples(Request[None]):
    kind: str
    namespace: str
    groups: list[SampleGroup]
    tuned: bool = True
    """Whether the recipe's method is attached. If not, its tokens are unknown."""


@dataclass
class GenerateFromExports(Request[None]):
    """Each sample as `NUMBER.png` in `folder`. A sample's control and references are files' paths."""

    paths: dict[str, str]
    samples: list[SampleRequest]
    folder: str


@dataclass
class GenerateGrid(Request[None]):
    """The same from checkpoints' manifests, numbered by checkpoint, then by strength, then by sample."""

    checkpoints: list[str]
    strengths: list[float]
    samples: list[SampleRequest]
    folder: str


class TrainResult(NamedTuple):
    """Its fields are the train stage's `details`, whose names are stored and public."""

    steps: int
    resumed_at: int
    ended_because: str | None
    pace: dict[str, int | float]
    peak_memory: dict[str, int]
    ways: list[str]
    """The optimizations in use."""
    device: str
    reads: dict[str, int]
    compared: dict[str, dict[str, int | float]]


class PreviewPlan(NamedTuple):
    """What training generates every `train.sample_every` steps, into the cache of samples."""

    namespace: str
    rows: list[list[SampleRequest]]
    base: Any
    """The base model's identity in a sample's key."""
    tuned: list[Any]
    """What follows the digest of the weights in a checkpoint's."""


class SnapshotPlan(NamedTuple):
    """At each save, training writes the UIs' files to a subfolder of `folder`."""

    folder: str
    metadata: dict[str, str]


@dataclass
class TrainRequest(Request[TrainResult]):
    """Train to the last step or to `pause`, from the manifest `start`. It also pauses to lend the GPU."""

    checkpoints: str
    """The kind of result that its checkpoints are."""
    pause: int | None
    start: str | None
    pinned: list[str]
    """The manifests of checkpoints that it must not prune."""
    keeps_optimizer: bool = False
    """With `resume_from`: whether the optimizer's state at `start` is of the recipe's optimizer."""
    record: str = ""
    """What trackers know this run by."""
    previews: PreviewPlan | None = None
    snapshots: SnapshotPlan | None = None


@dataclass
class TrackSamples(Request[None]):
    record: str
    grids: dict[int, str]
    """By step, a local image file."""
    scores: dict[int, dict[str, float]]


@dataclass
class MeasureLosses(Request[None]):
    namespace: str
    checkpoints: dict[str, str | None]
    """The manifest of each entry's checkpoint; None for the base model."""
    caption_fit: tuple[str, int] | None = None
    """The key of the entry for the captions' fit, and the most forward passes that it may take."""


@dataclass
class Embed(Request[None]):
    """Cache a scoring model's features."""

    setting: str
    folder: str
    namespace: str
    samples_namespace: str
    inputs: dict[str, int | str | None]
    """By key: a row of the dataset, a text, or None for the generated sample of that key."""


class ExportResult(NamedTuple):
    paths: dict[str, str]
    differences: dict[str, float]


@dataclass
class ExportRequest(Request[ExportResult]):
    checkpoint: str
    folder: str
    metadata: dict[str, str]


@dataclass
class WriteFiles(Request[ExportResult]):
    """As `ExportRequest`, but it reloads nothing to check the files, and so needs no GPU."""

    checkpoint: str
    folder: str
    metadata: dict[str, str]


@dataclass
class WriteSnapshot(Request[str]):
    """For a training whose ranks run on other machines. It replies with the folder of the files."""

    checkpoint: str
    plan: SnapshotPlan


class StepTimes(NamedTuple):
    device: str
    batch: tuple[int, int, int]
    """The timed batch's size, width and height."""
    seconds: dict[str, float]
    peak_memory: dict[str, int]
    optimizations: list[str]
    checks: list[tuple[str, bool, str]]
    compared: dict[str, dict[str, float]]


@dataclass
class TimeSteps(Request[StepTimes]):
    """Set up as a phase of `steps` updates of `passes` batches would, and time the largest bucket."""

    param_groups: list[str]
    regularised: bool
    steps: int
    passes: int


AnyRequest = (
    Ping
    | DescribeMachine
    | DescribeDevice
    | CheckDevice
    | FindFit
    | CaptionImages
    | TagImages
    | EmbedItems
    | EncodeForMasks
    | OutlineSubjects
    | CacheLatents
    | CacheText
    | EncodePrompts
    | GenerateSamples
    | GenerateFromExports
    | GenerateGrid
    | TrainRequest
    | TrackSamples
    | MeasureLosses
    | Embed
    | ExportRequest
    | WriteFiles
    | WriteSnapshot
    | TimeSteps
)
REQUESTS: TaggedJson[Request[Any]] = TaggedJson(AnyRequest)
