"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import functools
import sys
import time
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would keep only the last of an option that takes one value."""
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                ctx.fail(f"{option.opts[0]} is given {count} times, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Fine-tune image diffusion models. Start with `safelight demo`.",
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
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def _answering(as_json: bool) -> AbstractContextManager[dict[str, Any]]:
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
    autocaption: Annotated[bool, typer.Option("--autocaption", help="Have a model write those.")] = False,
    out: NewRecipe = Path("recipe.toml"),
    as_json: AsJson = False,
) -> None:
    """Write a first recipe for some photos."""
    from .commands import init

    with _answering(as_json) as answer:
        init.init(photos, model, out, caption, answer, text_encoder or (), vae, autocaption)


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
    from .commands import import_settings

    with _answering(as_json) as answer:
        import_settings.import_settings(source, out, answer)


@command()
def run(
    recipe: RecipeArgument,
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
    started = time.perf_counter()
    from ..configs import load_recipe
    from .commands.run import run_recipe

    with _answering(as_json) as answer:
        flags = ["export.despite_gates=true"] * anyway + [f"train.resume_from={resume_from}"] * bool(
            resume_from
        )
        loaded = load_recipe(recipe, [*(overrides or ()), *flags])
        run_recipe(loaded, answer, quiet=as_json, until=until, only=only, force=force or (), started=started)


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
        doctor.doctor(recipe, overrides, answer, quiet=as_json)


@command()
def plan(recipe: RecipeArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Say what would run, and why."""
    from .commands.run import opened_recipe, plan_recipe

    with _answering(as_json) as answer:
        plan_recipe(opened_recipe(recipe, overrides), answer, quiet=as_json)


@command()
def inspect(
    recipe: RecipeArgument,
    previews: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each crop and a contact sheet here.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page of crops and captions.")
    ] = None,
    captions: Annotated[
        bool, typer.Option("--write-captions", help="Save generated captions as new .txt files, to edit.")
    ] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show what the model will be shown."""
    from .commands.inspect import inspect_recipe
    from .commands.run import opened_recipe

    with _answering(as_json) as answer:
        inspect_recipe(
            opened_recipe(recipe, overrides), previews, answer, quiet=as_json, page=out, captions=captions
        )


@command()
def sample(
    recipe: RecipeArgument,
    prompt: Annotated[list[str], typer.Option(metavar="TEXT", help="What to generate. Several give a grid.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The image to write.")],
    control: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="The conditioning image, for LLLite.")
    ] = None,
    negative: Annotated[str | None, typer.Option(metavar="TEXT", help="Default: evaluate.negative.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**62)] = 0,
    checkpoint: Annotated[str | None, typer.Option(metavar="STEPS", help="As in 200,400, or all.")] = None,
    strength: Annotated[str | None, typer.Option(metavar="NUMBERS", help="As in 0.6,1.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Generate one image with the recipe's exported files, or a grid of checkpoints and strengths."""
    from ..tasks.tools.inference import Wish, generate_image
    from .commands.run import opened_recipe
    from .output.terminal import Display, say

    with _answering(as_json) as answer:
        with Display() as display:
            display.working("sample")
            wish = Wish(prompt, negative, control, seed, checkpoint, strength)
            generate_image(opened_recipe(recipe, overrides), display, wish, out)
        answer.update(status="done", picture=str(out.absolute()))
        say(f"Wrote {out}")


@command()
def report(
    recipe: RecipeArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Copy it here instead of opening it.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Open the report of the recipe's last run."""
    from .commands.run import opened_recipe
    from .commands.versions import show_report

    with _answering(as_json) as answer:
        browse = sys.stdout.isatty() and not (out or as_json)
        show_report(opened_recipe(recipe, overrides), out, browse, answer)


@command()
def compare(
    recipes: Annotated[list[str], typer.Argument(metavar="RECIPE...", help="One alone shows its versions.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")],
    versions: Annotated[str | None, typer.Option(metavar="NUMBERS", help="These, as in 1,3.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="The runs of the recipe's last sweep.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Put runs on one page: the settings that differ, curves, scores and samples."""
    from .commands import compare

    with _answering(as_json) as answer:
        compare.compare(recipes, overrides, versions, sweep, out, answer)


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
    from .commands.run import opened_recipe

    with _answering(as_json) as answer:
        versions.promote(opened_recipe(recipe, overrides), to, back, answer)


@command()
def lineage(
    recipe: RecipeArgument,
    version: Annotated[int | None, typer.Option(metavar="N", help="Show this version in full.")] = None,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="List those that have seen it.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Say which images, settings and parent made each published version."""
    from .commands.lineage import show_lineage
    from .commands.run import opened_recipe

    with _answering(as_json) as answer:
        show_lineage(opened_recipe(recipe, overrides), version, image, answer)


@command()
def forget(
    recipe: RecipeArgument,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Images, or their paths or digests.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Remove images' cached data from the store, and keep them out of later runs."""
    from .commands.lineage import forget_images
    from .commands.run import opened_recipe

    with _answering(as_json) as answer:
        forget_images(opened_recipe(recipe, overrides), files, answer)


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
        run_demo(folder, overrides or (), answer, quiet=as_json)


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
    from .commands.store import open_store, verify_store

    with _answering(as_json) as answer:
        verify_store(open_store(recipe, overrides or (), settle=repair), repair, answer)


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
    from .commands.store import collect, open_store

    with _answering(as_json) as answer:
        collect(open_store(recipe, overrides or (), settle=not dry_run), keep, grace, dry_run, answer)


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
