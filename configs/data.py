"""The tables of a recipe that say what the model is shown."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .section import Count, Location, Precision, Section, Share, Side, flattened

Corner = Annotated[int, Field(ge=0, le=2**20)]
ALPHA = "alpha"  # in place of a folder of masks: each image's own transparency
MOST_REFERENCES = 10
LEAST_CONFIDENCE = 0.05  # a tagger's lower ones are not cached
Confidence = Annotated[float, Field(ge=LEAST_CONFIDENCE, le=1)]


class Columns(Section):
    """Column names in a table, or member suffixes in a tar. The usual names are found without this."""

    image: str | None = None
    """The image, or its file name."""
    caption: str | None = None
    """The caption."""
    control: str | None = None
    """The conditioning image."""
    references: Annotated[tuple[str, ...], Field(max_length=MOST_REFERENCES)] = ()
    """The images to edit, in their order. One column may also hold a list of file names."""
    mask: str | None = None
    """The loss mask."""
    negative: str | None = None
    """A negative prompt, used when the item's caption is sampled."""


class Dataset(Section):
    """Images with their captions. A recipe has one or more."""

    path: Location
    """A folder, or one table, Parquet, Arrow, tar or zip file."""
    format: Literal["auto", "folder", "kohya", "kohya_json", "table", "parquet", "arrow", "webdataset"] = (
        "auto"
    )
    """The layout, if detection gets it wrong."""
    split: Literal["train", "validation", "test", "all"] = "train"
    """Which files to use, if their names divide the dataset into splits."""
    held_out: bool = False
    """Measure the validation loss on these images, and never train on them."""
    images: Location | None = None
    """The folder that a table's file names start from. Default: the table's own."""
    columns: Columns = Columns()
    caption: str | None = None
    """The caption of images that have none of their own."""
    caption_extension: Annotated[str, Field(pattern=r"^\.?\w+$")] | None = None
    """That of the caption files beside the images. Default: `.txt`, or else `.caption`."""
    template: str | None = None
    """Builds each caption from `{caption}`, `{stem}`, `{folder}` and any `{column}`."""
    lines: Literal["join", "first", "alternatives"] = "join"
    """A caption of several lines is joined with spaces, cut to its first, or gives one line at each step."""
    lists: Literal["auto", "tags", "alternatives"] = "auto"
    """A list of captions is joined with commas, or gives one at each step. `auto`: by their length."""
    encoding: str | None = None
    """That of the caption files and tables, such as `gbk` or `cp1251`. Default: Unicode or Windows-1252."""
    unescape: bool = False
    """Read `\\(` and `\\)` in captions as plain brackets, as ComfyUI does in a prompt."""
    negative: str | None = None
    """The negative prompt of items that have none of their own."""
    repeats: Annotated[int, Field(ge=1, le=10_000)] = 1
    """How often each image is seen in an epoch."""
    include: tuple[str, ...] = ()
    """Patterns such as `dogs/*`. If given, only items whose path matches one are used."""
    exclude: tuple[str, ...] = ()
    """Patterns of paths to leave out. `./a.jpg` is that one path, and no pattern."""
    include_all: bool = False
    """Also train on what looks like another trainer's masks, samples, caches and class images."""
    crops: dict[str, tuple[Corner, Corner, Corner, Corner]] = Field(default={})
    """By an image's path, the part to train on: `[left, top, right, bottom]`, in pixels."""
    control: Location | None = None
    """A folder of conditioning images, paired by name."""
    references: Annotated[tuple[Location, ...], Field(max_length=MOST_REFERENCES)] = ()
    """For [an edit](editing.md): a folder for each image that the model is given, paired by name."""
    mask: Location | None = None
    """A folder of loss masks, paired by name, or `"alpha"` for each image's own transparency."""
    allow_outside: bool = False
    """Follow rows that point outside the dataset: `../`, absolute paths and URLs."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # as `crops` has none

    @model_validator(mode="after")
    def _one_source_of_references(self) -> Self:
        if self.references and self.columns.references:
            raise ValueError("references and columns.references are both set; keep one")
        return self

    @field_validator("crops", mode="before")
    @classmethod
    def _names_with_dots(cls, crops: Any) -> Any:
        """Without quotes, TOML and `--set` take `7.jpg` for a table `7` that holds `jpg`."""
        return flattened(crops) if isinstance(crops, dict) else crops

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(
                'is no known encoding; use a name such as "gbk", "shift_jis" or "cp1251"'
            ) from None
        return name


class Scan(Section):
    """How much bad data a run puts up with."""

    max_skipped: Share = 0.2
    """The share of a dataset's items that may be unreadable before the run fails."""
    max_pixels: Count = 16384 * 16384
    """Larger images are refused before they are decoded."""


class Buckets(Section):
    """The sizes that images are trained at."""

    resolution: Side | tuple[Side, Side] | None = None
    """A side or `[width, height]`; every bucket has about this area. Default: the model's own."""
    step: Annotated[int, Field(ge=8, le=1024, multiple_of=8)] | None = None
    """Sides are multiples of this. Default: 64, or 32 below a resolution of 512."""
    min_side: Side | None = None
    """The shortest side of a bucket. Default: a quarter of the resolution."""
    max_side: Side | None = None
    """The longest side of a bucket. Default: twice the resolution."""
    max_aspect: Annotated[float, Field(ge=1)] = 4.0
    """The greatest ratio of a bucket's long side to its short one."""
    single: bool = False
    """Crop every image to exactly `resolution`."""
    upscale: bool = True
    """If false, a small image trains at its own size, rounded down to `step`."""
    interpolation: Literal["lanczos", "bicubic", "bilinear", "area", "nearest"] = "lanczos"
    """The resampling filter."""
    flip: bool = False
    """Mirror an image on half of its draws. Both sides are cached."""
    progressive: tuple[Side, ...] = ()
    """Smaller resolutions that each image also trains at, such as `[512, 768]`."""
    background: Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")] = "#ffffff"
    """The colour behind transparent pixels."""

    @property
    def size(self) -> tuple[int, int]:
        assert self.resolution is not None, "the model's defaults have not been applied"
        return (self.resolution,) * 2 if isinstance(self.resolution, int) else self.resolution


class Captions(Section):
    """What happens to a caption on its way to the model. Tags are the parts between commas."""

    trigger: str | None = None
    """Put first in every caption that lacks it, and never shuffled or dropped as a tag."""
    max_tokens: Annotated[int, Field(ge=8, le=1500)] | None = None
    """A multiple of 75, as CLIP reads chunks of that (default 225);
    for FLUX, T5's length (512; schnell 256).
    """
    clip_skip: Annotated[int, Field(ge=1)] | None = None
    """SD1 only: use the text encoder's n-th layer from the end, counted as kohya and A1111 do."""
    shuffle: bool = False
    """Shuffle the tags."""
    keep_tags: Annotated[int, Field(ge=0)] = 0
    """This many leading tags are neither shuffled nor dropped."""
    keep_separator: Annotated[str, Field(min_length=1)] | None = None
    """Such as `|||`. Tags before it, and after a second one, stay in place. It is not trained."""
    tag_dropout: Share = 0.0
    """The chance that a tag is left out."""
    dropout: Share = 0.0
    """The chance that the whole caption is replaced by the empty one."""
    variants: Annotated[int, Field(ge=1, le=256)] = 8
    """How many shuffled or thinned versions of each caption the text cache holds."""

    @property
    def varies(self) -> bool:
        return self.shuffle or self.tag_dropout > 0


class Autocaption(Section):
    """Captions written by a vision-language model, for the images that have none of their own."""

    model: Location | None = None
    """A hub id or folder (default `HuggingFaceTB/SmolVLM-Instruct`), or the name of the endpoint's model."""
    endpoint: Annotated[str, Field(pattern=r"^https?://[^/\s]+\S*$")] | None = None
    """An OpenAI-compatible API, such as Ollama's `http://127.0.0.1:11434/v1`. The images are sent there."""
    key_variable: Annotated[str, Field(pattern=r"^[A-Z][A-Z0-9_]{0,63}$")] = "OPENAI_API_KEY"
    """The name of the environment variable that holds the endpoint's key, if it needs one."""
    prompt: Annotated[str, Field(min_length=1)] = "Describe this image in one or two sentences."
    """What the model is asked about each image."""
    max_new_tokens: Annotated[int, Field(ge=1, le=8192)] = 200
    """The most tokens in an answer."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 8
    """Captions are generated and stored this many at a time."""
    concurrency: Annotated[int, Field(ge=1, le=256)] = 4
    """The most requests that the endpoint gets at once."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 120
    """Seconds to wait for an answer of the endpoint."""
    retries: Annotated[int, Field(ge=0, le=20)] = 3
    """How often a failed request is repeated."""
    rewrite: bool = False
    """Remove openings such as "In this image we can see", and put the trigger in the subject's place."""
    class_word: Annotated[str, Field(pattern=r"\w")] | None = None
    """What `rewrite` takes for the subject. With `dog`, "a brown puppy" becomes "a sks dog"."""
    tagger: Location | None = None
    """A WD tagger such as `SmilingWolf/wd-swinv2-tagger-v3`. A `model` or `endpoint` adds a sentence."""
    tag_threshold: Confidence = 0.35
    """The least confidence of a general tag."""
    character_threshold: Confidence = 0.85
    """The least confidence of a character's name. 1 leaves all names out."""
    exclude_tags: tuple[str, ...] = ()
    """Tags to leave out, such as those that the trigger should stand for. `* hair` matches several."""

    @model_validator(mode="after")
    def _nothing_is_idle(self) -> Self:
        if self.class_word and not self.rewrite:
            raise ValueError("class_word is only used with rewrite = true; set that, or remove it")
        of_tagger = self.keyed().keys() & {"tag_threshold", "character_threshold", "exclude_tags"}
        if of_tagger and not self.tagger:
            raise ValueError(f"{min(of_tagger)} needs a tagger; set tagger, or remove it")
        return self

    @property
    def writes_sentences(self) -> bool:
        return bool(self.model or self.endpoint or not self.tagger)

    @property
    def local_model(self) -> str:
        # Its processor needs no torchvision, and its 2.2B weights fit an 8 GB GPU.
        return self.model or "HuggingFaceTB/SmolVLM-Instruct"


class Curate(Section):
    """A look at each image and its caption before training. The table alone reports what is found."""

    model: Location = "google/siglip2-base-patch16-224"
    """A SigLIP model, as a hub id or a folder."""
    drop: tuple[Literal["stranger", "mismatch"], ...] = ()
    """Leave out the images that do not show their set's subject, or that do not fit their captions."""


class Automask(Section):
    """Loss masks of the subject, for the images that have none of their own."""

    model: Location = "facebook/sam-vit-base"
    """The Segment Anything model that outlines the subject, as a hub id or a folder."""
    subject_model: Location = "facebook/dinov2-small"
    """The DINOv2 model that finds what the images have in common."""
    background: Share = 0.1
    """The weight of what lies outside the subject. At 0, nothing keeps the model from spoiling it."""


class Cache(Section):
    """What is encoded ahead of training."""

    latents: bool = True
    """If false, the store holds cropped pixels and the VAE runs at every step."""
    text: bool = True
    """If false, the text encoders run at every step."""
    precision: Precision = "auto"
    """The dtype of VAE and frozen text encoders. `auto`: bfloat16 where the GPU has it, else float32."""
    quantize_text: bool | None = None
    """Keep T5's or Qwen's frozen weights in 8 bits. Default: if `train.quantize` is `int8` or `nf4`."""
    local_gb: Annotated[float, Field(ge=0)] = 20
    """How much of a remote store training keeps on the local disk."""


class Validation(Section):
    """Images held out of training, to measure the loss on."""

    share: Share = 0.0
    """The share held out. An image's bytes decide its side, so it stays there as the dataset grows."""
    group_duplicates: bool = False
    """Keep near-duplicates on one side: they are held out only if each of them would be."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 4
    """How many fixed pairs of noise and timestep each image is measured at."""
    max_items: Count = 64
    """At most this many held-out images are measured."""

    @model_validator(mode="after")
    def _leaves_something(self) -> Self:
        if self.share == 1:
            raise ValueError("share = 1 leaves nothing to train on; use a share such as 0.1")
        return self
