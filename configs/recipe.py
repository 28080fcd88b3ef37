"""The recipe's schema. Each docstring here is a line of the reference in docs/recipe.md."""

from __future__ import annotations

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from .cluster import Cluster
from .data import Autocaption, Automask, Buckets, Cache, Captions, Curate, Dataset, Scan, Validation
from .method import KINDS, Method
from .quality import Check, Evaluate, Gate
from .section import Count, Guidance, Location, Precision, Rate, SamplerSteps, Section, Seed

Timestep = Annotated[int, Field(ge=0, le=1000)]
Conditioning = Literal["control", "references"]
FormatName = Literal["kohya", "diffusers", "sd-scripts", "embedding", "lllite", "pipeline", "checkpoint"]


class Model(Section):
    """The base model."""

    source: Location
    """A hub id, a diffusers folder, a `.safetensors` checkpoint or denoiser, or `miniature:NAME`."""
    text_encoders: tuple[Location, ...] = ()
    """`.safetensors` files, in any order. Needed if `source` has none; otherwise they replace its own."""
    vae: Location | None = None
    """A hub id, a folder or a `.safetensors` file. Needed if `source` has no VAE; otherwise a replacement."""
    distilled: bool | None = None
    """Whether `source` is a [Turbo](models.md#turbo-models) or the like. Default: by its config or name."""
    training_adapter: Location | None = None
    """For a distilled model: a frozen LoRA's file, on in training and off in samples and exports."""
    evaluate_on: Location | None = None
    """A model of the same family, such as its Turbo, whose denoiser generates the evaluation's samples."""
    configs: Location | None = None
    """For a single file: a diffusers folder of configs and tokenizers. Default: from ungated hub models."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    variant: str | None = None
    """Which weight files to use where there are several. Default: `fp16` from the hub, else the plain."""
    prediction: Literal["epsilon", "v_prediction"] | None = None
    """What the model predicts. Default: what its files say."""
    zero_terminal_snr: bool | None = None
    """Rescale the noise schedule to end in pure noise. Default: what the model's files say."""


class Prior(Section):
    """Prior preservation: class images trained beside the subject, so that the class keeps its meaning."""

    prompt: Annotated[str, Field(min_length=1)]
    """The class prompt, such as `a photo of a dog`."""
    images: Annotated[int, Field(ge=1, le=100_000)] = 200
    """How many class images the base model generates."""
    path: Location | None = None
    """A folder of class images to use instead."""
    weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of the class images' loss."""
    negative: str | None = None
    """The negative prompt they are generated with."""
    steps: SamplerSteps | None = None
    """Sampling steps. Default: the model's, as in `[evaluate]`."""
    guidance: Guidance | None = None
    """Guidance scale. Default: the model's, as in `[evaluate]`."""


class OutputPreservation(Section):
    """Holds a LoRA to the base model on its own images, captioned with the class in the trigger's place."""

    class_word: Annotated[str, Field(pattern=r"\S")]
    """What replaces `captions.trigger`, such as `dog`."""
    weight: Annotated[float, Field(gt=0)] = 1.0
    """The weight of that loss."""


class Train(Section):
    """The training loop."""

    steps: Count | None = None
    """How often the weights are updated, in each of `cycles`. Default: 1000."""
    epochs: Count | None = None
    """Passes over the data in one cycle, in place of `steps`."""
    cycles: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Training repeats this many times, each restarting the schedule."""
    train_text_encoder_cycles: Annotated[int, Field(ge=0)] | None = None
    """Text encoders and embeddings train, and dropout is on, in this many cycles only. Default: all."""
    start_from: Literal["base", "promoted"] = "base"
    """With `promoted`, a run whose inputs have changed starts from the published model's weights."""
    resume_from: Count | None = None
    """Go on from this step of the recipe's earlier run, though settings or captions have changed."""
    batch_size: Count = 1
    """Images in one forward pass."""
    accumulation: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Batches in one update."""
    learning_rate: Rate | None = None
    """Default: 1e-4, but textual inversion 5e-3, full 5e-6, LLLite 2e-4; and 1 with Prodigy."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls. Only `constant` lets a finished run resume to more steps."""
    warmup: Annotated[int, Field(ge=0)] = 0
    """Steps over which the learning rate rises from zero."""
    hold: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the steps that pass before the learning rate starts to fall."""
    optimizer: Literal["adamw", "adamw8bit", "adafactor", "prodigy", "muon"] = "adamw"
    """`adamw8bit` needs the `8bit` extra, `prodigy` the `prodigy` extra. `muon` takes AdamW's rates."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """Decoupled weight decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    min_snr_gamma: Rate | None = None
    """Min-SNR loss weighting; 5 is usual."""
    noise_offset: Annotated[float, Field(ge=0)] = 0.0
    """The strength of offset noise."""
    shift: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """Flow models: above 1, more [steps at high noise](models.md#noise-levels). Default: sampling's shift."""
    timestep_distribution: Literal["logit_normal", "uniform"] = "logit_normal"
    """Flow models: how noise levels are drawn, before the shift."""
    timestep_range: tuple[Timestep, Timestep] = (0, 1000)
    """Timesteps are drawn from the first up to, but without, the second."""
    timestep_bias: Rate = 1.0
    """Above 1 favours high noise, where layout and colour are settled; below 1, fine detail."""
    precision: Precision = "auto"
    """The frozen weights' dtype. `auto`: bfloat16 on GPUs that have it, float16 on others, else float32."""
    quantize: Literal["float8", "int8", "nf4"] | None = None
    """Keep the denoiser's frozen blocks in [8 or 4 bits](speed.md#quantization). It changes results."""
    float8: bool = False
    """The same as `quantize = "float8"`. `quantize` overrides it."""
    memory_gib: Annotated[float, Field(ge=2)] | None = None
    """The most VRAM that any stage takes. Default: all that is free."""
    gradient_checkpointing: bool | None = None
    """Trades time for memory. Default: in as many blocks as it takes for one image to fit."""
    executor: Literal["auto", "eager", "graph"] = "auto"
    """`auto` replays CUDA graphs if it times a gain, and `graph` always. `eager` is diffusers and PEFT."""
    fuse: bool | None = None
    """Run adapters and attention's projections in fewer kernels. Default: unless `executor` is `eager`."""
    compile: bool | None = None
    """Compile the transformer blocks. Default: on CUDA, if the run is long enough and it times a gain."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where every stage runs its models."""
    save_every: Count | None = None
    """Steps between checkpoints. Default: a fifth of the run, but from 20 to 1000."""
    save_every_epochs: Count | None = None
    """Epochs between checkpoints, in place of `save_every`."""
    keep_checkpoints: Count = 5
    """How many of the latest checkpoints are kept and scored, beside that of the lowest held-out loss."""
    sample_every: Count | None = None
    """Steps between previews of `evaluate.prompts`. Default: none until the end."""
    tensorboard: Location | None = None
    """A folder for TensorBoard logs. Needs the `tensorboard` extra."""
    report_to: tuple[Literal["mlflow", "wandb"], ...] = ()
    """Trackers that get the settings, curves and samples. Each needs the extra of its name."""

    def usual_rate(self, kind: str) -> float:
        """The default learning rate for that method. Prodigy finds its own, which this only multiplies."""
        return 1.0 if self.optimizer == "prodigy" else KINDS[kind].learning_rate

    @property
    def quantization(self) -> str | None:
        return self.quantize or ("float8" if self.float8 else None)

    @property
    def keyed_quantization(self) -> dict[str, str | bool]:
        """Both spellings of float8 have the key that `float8` has in release 0.1."""
        kind = self.quantization
        return {} if not kind else {"float8": True} if kind == "float8" else {"quantize": kind}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("steps and epochs are both set; keep one")
        if self.save_every and self.save_every_epochs:
            raise ValueError("save_every and save_every_epochs are both set; keep one")
        if self.resume_from and self.start_from != "base":
            raise ValueError("resume_from and start_from are both set; keep one")
        if self.timestep_range[0] >= self.timestep_range[1]:
            raise ValueError("timestep_range must rise, as in [200, 800]")
        if self.hold and self.schedule == "constant":
            raise ValueError('hold needs a schedule that falls; set schedule = "linear" or remove hold')
        return self


class Export(Section):
    """The files that a run ends with."""

    to: Location = "out"
    """The folder in which the finished files are published."""
    side_copy_of: Location | None = None
    """The recipe's own folder, if `to` only gets a copy that is no new version. `--set export.to` sets it."""
    formats: tuple[FormatName, ...] = ()
    """Default: the method's, but not `sd-scripts`; `kohya` alone where that file serves diffusers too."""
    precision: Literal["float32", "bfloat16", "float16"] | None = None
    """Default: float16, but float32 for embeddings and LLLite."""
    checkpoint: Literal["best", "recommended", "last"] | Count = "recommended"
    """Which checkpoint is exported: by its samples, by the held-out loss, the last, or a step."""
    also: Literal["all"] | tuple[Count, ...] = ()
    """`all`, or a list of steps. Those checkpoints are written too, as `NAME-000200.safetensors`."""
    snapshots: bool = False
    """At each save, write `snapshots/NAME-000200.safetensors` in `to`. It is no published version."""
    despite_gates: bool = False
    """Publish even if a gate fails."""
    bundle_embeddings: bool = False
    """Pivotal: also put the embeddings inside the kohya file. A1111 reads that; diffusers rejects it."""


class Recipe(Section):
    """One fine-tuning job."""

    name: str = "safelight"
    """Names the run and its files. Default: the recipe's file name."""
    history: Annotated[str, Field(min_length=1)] | None = None
    """Names its published versions and runs in the store. Default: `name`; and also `export.to`,
    if it has no `name` and its store is not beside it.
    """
    seed: Seed = 0
    """Fixes the adapter's start, the batch order, the noise and the class images."""
    store: Location = ".safelight"
    """Where caches, checkpoints and results are kept. Recipes can share one."""
    compare_with: str | None = None
    """The `history` in this store whose published model `promoted` means. Default: its own."""
    credentials: Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")] | None = None
    """A Prefect block such as `aws-credentials/nightly`. Default: those in the environment."""
    model: Model
    datasets: Annotated[tuple[Dataset, ...], Field(min_length=1)]
    scan: Scan = Scan()
    buckets: Buckets = Buckets()
    captions: Captions = Captions()
    autocaption: Autocaption | None = None
    curate: Curate | None = None
    automask: Automask | None = None
    cache: Cache = Cache()
    validation: Validation = Validation()
    method: Method = Method()
    prior: Prior | None = None
    output_preservation: OutputPreservation | None = None
    train: Train = Train()
    check: Check = Check()
    evaluate: Evaluate = Evaluate()
    gates: tuple[Gate, ...] = ()
    export: Export = Export()
    cluster: Cluster = Cluster()

    @property
    def global_batch_size(self) -> int:
        """The batch size over all the processes that train."""
        return self.train.batch_size * self.cluster.size

    whole_batch = global_batch_size  # its name in release 0.1

    @property
    def promoted_name(self) -> str:
        return self.compare_with or self.history or self.name

    @property
    def reference_count(self) -> int:
        """The most folders or columns of references that a dataset has."""
        return max(len(dataset.references or dataset.columns.references) for dataset in self.datasets)

    @property
    def conditioning(self) -> Conditioning | None:
        """The kind of image that guides the model beside the caption."""
        return "control" if self.method.needs_control else "references" if self.reference_count else None

    @property
    def vision_models(self) -> dict[str, str]:
        """By setting, the location of each model that looks at images on this machine."""
        named: dict[str, str | None] = {}
        if captioner := self.autocaption:
            is_local = captioner.writes_sentences and not captioner.endpoint
            named["autocaption.model"] = captioner.local_model if is_local else None
            named["autocaption.tagger"] = captioner.tagger
        if self.curate:
            named["curate.model"] = self.curate.model
        if self.automask:
            named["automask.model"] = self.automask.model
            named["automask.subject_model"] = self.automask.subject_model
        if self.evaluate.prompts != () and not self.reference_count:
            named["evaluate.subject_model"] = self.evaluate.subject_model
            named["evaluate.prompt_model"] = self.evaluate.prompt_model
        return {setting: location for setting, location in named.items() if location}

    @property
    def caches_text(self) -> bool:
        return self.cache.text and not self.method.changes_text

    @property
    def pauses_for_previews(self) -> bool:
        """Whether they take another denoiser than training has: `model.evaluate_on`, or an unsharded one."""
        return bool(self.model.evaluate_on) or self.cluster.is_sharded

    @field_validator("name")
    @classmethod
    def _fits_a_file_name(cls, name: str) -> str:
        if re.search(r'[\x00-\x1f\x7f/\\:*?"<>|]', name) or not name.strip(". ") or len(name.encode()) > 200:
            raise ValueError(
                'becomes a file name, so it must be short, not empty, and without / \\ : * ? " < > |'
            )
        return name

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        if self.method.trains_base and (self.model.training_adapter or self.model.evaluate_on):
            raise ValueError("model.training_adapter and model.evaluate_on are for adapters; remove them")
        kind, formats = self.method.kind, KINDS[self.method.kind].all_formats
        if wrong := [name for name in self.export.formats if name not in formats]:
            raise ValueError(f"export.formats: {kind} is exported as {' or '.join(formats)}, not {wrong[0]}")
        if kind == "pivotal" and self.export.formats and "embedding" not in self.export.formats:
            raise ValueError('export.formats: the LoRA is of no use without its tokens; add "embedding"')
        if self.export.bundle_embeddings and kind != "pivotal":
            raise ValueError('export.bundle_embeddings needs method.kind = "pivotal"')
        frozen = [name for name in ("quantize", "float8", "fuse") if getattr(self.train, name)]
        if self.method.trains_base and frozen:
            raise ValueError(f"train.{frozen[0]} is for frozen weights, and {kind} has none; remove it")
        if all(dataset.held_out for dataset in self.datasets):
            raise ValueError("every dataset is held_out, which leaves nothing to train on; add another")
        if self.prior and self.method.needs_control:
            raise ValueError("[prior] cannot go with lllite, as class images have no control; remove it")
        if self.output_preservation and (kind not in ("lora", "lokr") or self.prior):
            raise ValueError("[output_preservation] is for a LoRA or a LoKr without [prior]; remove it")
        if self.output_preservation and not (self.captions.trigger or "").strip():
            raise ValueError(
                '[output_preservation] needs captions.trigger, the word to replace, such as "sks"'
            )
        if not self.method.needs_control:
            controls = [dataset.control or dataset.columns.control for dataset in self.datasets]
            if any(controls) or any(prompt.control for prompt in self.evaluate.prompts or ()):
                raise ValueError(f'{kind} would ignore control; remove it, or set method.kind = "lllite"')
        if not self.method.needs_control and any(gate.score == "control_gain" for gate in self.gates):
            raise ValueError(f"gates: {kind} has no control_gain; remove that gate")
        if self.reference_count and (self.prior or self.output_preservation or self.method.needs_control):
            raise ValueError(
                "references cannot go with [prior], [output_preservation] or lllite; remove one. "
                "A further dataset without references keeps a model generating"
            )
        for score in (gate.score for gate in self.gates):
            if score == "class_drift" and not (self.evaluate.class_prompt or self.prior):
                raise ValueError("gates: class_drift needs evaluate.class_prompt; set it")
            if score == "diversity" and len(self.evaluate.seeds) < 2:
                raise ValueError("gates: diversity needs two evaluate.seeds; add one")
            if score not in ("validation_loss", "control_gain") and self.evaluate.prompts == ():
                raise ValueError(f"gates: {score} needs evaluate.prompts; add some")
        text_cycles = self.train.train_text_encoder_cycles
        if text_cycles is not None:
            if text_cycles and not self.method.changes_text:
                raise ValueError(
                    "train.train_text_encoder_cycles needs method.text_encoders or method.tokens"
                )
            if text_cycles == 0 and self.method.tokens:
                raise ValueError("train.train_text_encoder_cycles = 0 leaves the tokens untrained; raise it")
            if text_cycles < self.train.cycles and kind == "textual_inversion":
                raise ValueError("train.train_text_encoder_cycles leaves later cycles idle; remove it")
        return self

    @model_validator(mode="after")
    def _cluster_agrees(self) -> Self:
        cluster, train = self.cluster, self.train
        if (
            cluster.nodes > 1
            and cluster.launcher == "local"
            and train.sample_every
            and self.pauses_for_previews
        ):
            cause = "cluster.sharding" if cluster.is_sharded else "model.evaluate_on"
            raise ValueError(
                f"train.sample_every with {cause} pauses training, which several nodes cannot; "
                'remove it, or set cluster.launcher = "ray"'
            )
        if cluster.sharding == "none":
            return self
        if self.method.kind not in ("lora", "lokr", "full") or self.method.text_encoders:
            raise ValueError(
                "cluster.sharding is for a lora, lokr or full fine-tune of the denoiser alone; remove it"
            )
        if train.quantization:
            raise ValueError("cluster.sharding cannot share out quantized weights; remove train.quantize")
        if train.optimizer != "adamw":
            raise ValueError(
                f"cluster.sharding cannot share out the state of {train.optimizer}; "
                'set train.optimizer = "adamw"'
            )
        return self
