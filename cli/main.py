"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

if TYPE_CHECKING:
    from .output.answers import Answer


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would keep only the last of an option that takes one value."""
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                ctx.fail(f"{option.opts[0]} is given {count} times, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Fine-tune image diffusion models. Start with `safelight ui`, or `safelight demo`.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
command = functools.partial(app.command, cls=_Command)

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file's path or URL.")]
StoreArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A recipe, or its store's folder or URL.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SETTING=VALUE", help="Override a setting, as in train.steps=500."),
]
NewRecipe = Annotated[Path, typer.Option("--out", metavar="FILE", help="The recipe to write.")]
RunId = Annotated[
    str | None, typer.Option("--run", metavar="ID", help="As `runs` shows it. Default: the newest that fits.")
]
Checkpoints = Annotated[
    str | None, typer.Option("--checkpoint", metavar="STEPS", help="As in 200,400, or all.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def _answering(as_json: bool) -> AbstractContextManager[Answer]:
    from .output.answers import answering

    return answering(as_json)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"safelight {version('safelight')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@command()
def ui(
    folder: Annotated[Path, typer.Argument(help="Where the projects lie.")] = Path(),
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 4280, or any that is free.")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the link.")] = False,
) -> None:
    """Open the app in the browser: photos, captions, recipes, runs and results."""
    from .commands import ui

    with _answering(as_json=False):
        ui.ui(folder, host, port, not no_browser)


@command()
def init(
    photos: Annotated[
        str, typer.Argument(metavar="PHOTOS", help="A folder of images, or any other dataset.")
    ],
    model: Annotated[
        str, typer.Option(metavar="SOURCE", help="A hub id, a folder or a .safetensors file.")
    ] = "stabilityai/stable-diffusion-xl-base-1.0",
    text_encoder: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Once for each. Default: found in ComfyUI's folders if needed."),
    ] = None,
    vae: Annotated[str | None, typer.Option(metavar="SOURCE", help="Default: as for --text-encoder.")] = None,
    caption: Annotated[str | None, typer.Option(metavar="TEXT", help="For images without a caption.")] = None,
    reference: Annotated[
        list[str] | None,
        typer.Option(metavar="FOLDER", help="For an edit: the images before it, named as PHOTOS are."),
    ] = None,
    autocaption: Annotated[bool, typer.Option("--autocaption", help="Have a model write those.")] = False,
    curate: Annotated[
        bool | None,
        typer.Option(
            help="Have SigLIP (1.5 GB) find strangers and the class word. Default: unless it is a miniature.",
            show_default=False,
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Of the LoRA's file. Default: the recipe's.")
    ] = None,
    trigger: Annotated[
        str | None, typer.Option(metavar="WORD", help="Put in every caption, to prompt with.")
    ] = None,
    export_to: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where the files go. Default: out.")
    ] = None,
    out: NewRecipe = Path("recipe.toml"),
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write a first recipe for some photos."""
    from ..api.recipes.init import init
    from .commands.init import show_new_recipe
    from .output.display import Display

    with _answering(as_json) as answer:
        with Display("looking") as display:
            new = init(
                photos,
                model,
                out,
                caption=caption,
                autocaption=autocaption,
                curate=curate,
                references=reference or (),
                text_encoders=text_encoder or (),
                vae=vae,
                name=name,
                trigger=trigger,
                export_to=export_to,
                overrides=overrides or (),
                listener=display,
            )
        show_new_recipe(new, out, answer)


@command("import", context_settings={"ignore_unknown_options": True})
@command("import-kohya", context_settings={"ignore_unknown_options": True}, help="The same as import.")
def import_settings(
    source: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE", help="A file of settings, a script, a command line, or -; then any options."
        ),
    ],
    out: NewRecipe = Path("recipe.toml"),
    as_json: AsJson = False,
) -> None:
    """Turn the settings of sd-scripts, the kohya_ss GUI, ai-toolkit or OneTrainer into a recipe."""
    from ..api.recipes.importing import import_settings
    from .commands.init import show_imported

    with _answering(as_json) as answer:
        show_imported(import_settings(source, out), out, answer)


@command()
def run(
    recipes: Annotated[
        list[str], typer.Argument(metavar="RECIPE...", help="Several run one after the other.")
    ],
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")] = None,
    only: Annotated[str | None, typer.Option(metavar="STAGE", help="Run this stage alone.")] = None,
    force: Annotated[
        list[str] | None, typer.Option(metavar="STAGE", help="Run it even if it is cached.")
    ] = None,
    resume_from: Annotated[
        int | None, typer.Option(min=1, metavar="STEP", help="Go on from there, though settings changed.")
    ] = None,
    anyway: Annotated[bool, typer.Option("--export-anyway", help="Publish even if a gate fails.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run the stages whose inputs have changed.

    They are priors, scan, caption, bucket, latents, text, train, evaluate and export.
    """
    from ..api.running import Selection
    from .commands import run

    settings = list(overrides or ())
    if anyway:
        settings.append("export.despite_gates=true")
    if resume_from:
        settings.append(f"train.resume_from={resume_from}")
    with _answering(as_json) as answer:
        run.run(recipes, settings, Selection(until, only, force or ()), answer)


@command()
def runs(recipe: RecipeArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """List the recipe's runs, with their status and checkpoints."""
    from .commands import run

    with _answering(as_json) as answer:
        run.runs(recipe, overrides or (), answer)


@command()
def stop(recipe: RecipeArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Have the recipe's run save and end, wherever it was started."""
    from .commands import run

    with _answering(as_json) as answer:
        run.stop(recipe, overrides or (), answer)


@command()
def export(
    recipe: RecipeArgument,
    out: Annotated[str, typer.Option(metavar="FILE", help="The .safetensors file to write.")],
    checkpoint: Annotated[int | None, typer.Option(metavar="STEP", help="Default: the newest.")] = None,
    run_id: RunId = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint to a file, also of a running or stopped run. It publishes no version."""
    from .commands import checkpoints

    with _answering(as_json) as answer:
        checkpoints.export(recipe, overrides or (), checkpoint, run_id, out, answer)


@command()
def doctor(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="Also time a few of its steps.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check torch, the GPU, the disk and the hub, and say how to fix what fails."""
    from .commands import doctor

    with _answering(as_json) as answer:
        doctor.doctor(recipe, overrides or (), answer)


@command()
def plan(recipe: RecipeArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Say what would run, and why."""
    from .commands import run

    with _answering(as_json) as answer:
        run.plan(recipe, overrides or (), answer)


@command()
def inspect(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe, or a folder of images.")],
    model: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="For a folder. Default: SDXL's buckets.")
    ] = None,
    previews: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each crop and a contact sheet here.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page of crops and captions.")
    ] = None,
    captions: Annotated[
        bool, typer.Option("--write-captions", help="Save generated captions as new .txt files, to edit.")
    ] = False,
    masks: Annotated[
        Path | None, typer.Option("--write-masks", metavar="DIR", help="Save generated masks here, to edit.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show what the model will be shown."""
    from .commands import inspect

    with _answering(as_json) as answer:
        inspect.inspect(recipe, overrides or (), model, previews, out, captions, masks, answer)


@command()
def sample(
    recipe: RecipeArgument,
    prompt: Annotated[list[str], typer.Option(metavar="TEXT", help="What to generate. Once for each.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The picture, or the grid of several.")],
    negative: Annotated[str | None, typer.Option(metavar="TEXT", help="Default: evaluate.negative.")] = None,
    seed: Annotated[
        list[str] | None, typer.Option(metavar="NUMBERS", help="As in 1,2,3. Default: 0.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Default: buckets.resolution.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Default: evaluate.steps.")] = None,
    guidance: Annotated[float | None, typer.Option(metavar="CFG", help="Default: evaluate.guidance.")] = None,
    control: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="The conditioning image, for LLLite.")
    ] = None,
    reference: Annotated[
        list[str] | None, typer.Option(metavar="IMAGE", help="An image to edit. Once for each.")
    ] = None,
    checkpoint: Checkpoints = None,
    strength: Annotated[str | None, typer.Option(metavar="NUMBERS", help="As in 0.6,1.")] = None,
    run_id: RunId = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Generate pictures with the published files, or with any run's checkpoints."""
    from .commands import checkpoints

    with _answering(as_json) as answer:
        checkpoints.sample(
            recipe,
            overrides or (),
            answer,
            prompts=prompt,
            out=out,
            seeds=seed or (),
            negative=negative,
            size=size,
            steps=steps,
            guidance=guidance,
            control=control,
            references=reference or (),
            checkpoints=checkpoint,
            strengths=strength,
            run_id=run_id,
        )


@command()
def report(
    recipe: RecipeArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Copy it here instead of opening it.")
    ] = None,
    run_id: RunId = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Open the report of the recipe's last run, finished or not."""
    from .commands import checkpoints

    with _answering(as_json) as answer:
        browse = sys.stdout.isatty() and not (out or as_json)
        checkpoints.report(recipe, overrides or (), out, run_id, browse, answer)


@command()
def compare(
    recipes: Annotated[list[str], typer.Argument(metavar="RECIPE...", help="One alone shows its versions.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")],
    versions: Annotated[str | None, typer.Option(metavar="NUMBERS", help="These, as in 1,3.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="The runs of the recipe's last sweep.")] = False,
    checkpoint: Checkpoints = None,
    run_ids: Annotated[
        list[str] | None, typer.Option("--run", metavar="ID", help="As `runs` shows it. Once for each.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Put runs or checkpoints on one page: the settings that differ, curves, scores and samples."""
    from .commands import checkpoints

    with _answering(as_json) as answer:
        checkpoints.compare(recipes, overrides or (), versions, sweep, checkpoint, run_ids or (), out, answer)


@command()
def promote(
    recipe: RecipeArgument,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Publish this version.")] = None,
    back: Annotated[bool, typer.Option("--back", help="Publish the version before the current one.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """List the published versions, or go back to one."""
    from .commands import versions

    with _answering(as_json) as answer:
        versions.promote(recipe, overrides or (), to, back, answer)


@command()
def lineage(
    recipe: RecipeArgument,
    version: Annotated[int | None, typer.Option(metavar="N", help="Show this version in full.")] = None,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="List those that have seen it.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Say which images, settings and parent made each published version."""
    from .commands import lineage

    with _answering(as_json) as answer:
        lineage.lineage(recipe, overrides or (), version, image, answer)


@command()
def forget(
    recipe: RecipeArgument,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Images, or their paths or digests.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Remove images' cached data from the store, and keep them out of later runs."""
    from .commands import lineage

    with _answering(as_json) as answer:
        lineage.forget(recipe, overrides or (), files, answer)


@command()
def serve(
    recipe: RecipeArgument,
    cron: Annotated[str | None, typer.Option(help='When to run, as in "0 3 * * *".')] = None,
    timezone: Annotated[str | None, typer.Option(help="The schedule's. Default: UTC.")] = None,
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="The local server's port, if none is configured.")
    ] = 4200,
    overrides: Overrides = None,
) -> None:
    """Serve the recipe as Prefect deployments, on a schedule."""
    from .commands import serve

    with _answering(as_json=False):
        serve.serve(recipe, overrides or (), cron, timezone, port)


@command()
def sweep(
    recipe: RecipeArgument,
    overrides: Annotated[
        list[str], typer.Option("--set", metavar="SETTING=A,B", help="Values to try, as in method.rank=8,16.")
    ],
    rank_by: Annotated[str, typer.Option(metavar="SCORE", help="The score to rank by.")] = "validation_loss",
    as_json: AsJson = False,
) -> None:
    """Run every combination of some settings, and rank the results."""
    from .commands import sweep

    with _answering(as_json) as answer:
        sweep.sweep(recipe, overrides, rank_by, answer)


@command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where its files go.")] = Path("safelight-demo"),
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Teach a toy model a new subject, on any computer."""
    from .commands.demo import run_demo

    with _answering(as_json) as answer:
        run_demo(folder, overrides or (), answer)


@command()
def verify(
    recipe: StoreArgument,
    repair: Annotated[
        bool, typer.Option("--repair", help="Remove what is damaged; the next run remakes it.")
    ] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check every byte of the store."""
    from .commands import store

    with _answering(as_json) as answer:
        store.verify(recipe, overrides or (), repair, answer)


@command()
def gc(
    recipe: StoreArgument,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    keep: Annotated[
        int, typer.Option(min=0, help="Spare what this many of each recipe's last runs need.")
    ] = 3,
    grace: Annotated[float, typer.Option(min=0, metavar="HOURS", help="Spare files that are newer.")] = 1,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Delete what no recent or live run needs from the store, and merge small packs."""
    from .commands import store

    with _answering(as_json) as answer:
        store.gc(recipe, overrides or (), keep, grace, dry_run, answer)


@command()
def recipes(name: Annotated[str | None, typer.Argument(help="The one to print.")] = None) -> None:
    """List the ready recipes, or print one."""
    from .commands import init

    with _answering(as_json=False):
        init.recipes(name)


@command()
def schema(
    markdown: Annotated[bool, typer.Option("--markdown", help="As a reference page.")] = False,
) -> None:
    """Print the recipe's JSON Schema, for editors."""
    from ..configs.reference import json_schema, reference
    from .output.answers import print_json

    if markdown:
        print(reference(), end="")
    else:
        print_json(json_schema())
