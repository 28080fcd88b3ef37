"""The recipe's settings, with its plan beside them."""

from __future__ import annotations

import json
from typing import Any

from fastapi import APIRouter, Response

from ...api.edited_files import Changed
from ...api.planning import training_figures
from ...api.recipes.editing import RecipeFile, by_setting
from ...configs import UserError
from ...configs.form import COMMON
from ...configs.redaction import redacted
from ..rendering import go_to, render
from ..site import Form, Site, TheSite, text

router = APIRouter()


def _fields(file: RecipeFile, edits: dict[str, str]) -> dict[str, Any]:
    groups, opened = file.groups(), file.texts()
    fields = {field.name: field for group in groups for field in group.fields}
    return {
        "groups": groups,
        "common": {label: fields[name] for name, label in COMMON.items() if name in fields},
        "opened": json.dumps(opened),
        "texts": opened | {name: redacted(value) for name, value in edits.items()},
        "version": file.version,
    }


@router.get("/recipe")
def settings(site: TheSite, recipe: str, as_text: bool = False) -> Response:
    file, values = RecipeFile.open(site.workspace.path(recipe)), dict[str, Any]()
    try:
        values = _fields(file, {})
        values["recipe"] = site.workspace.recipe(recipe)
    except UserError as error:  # the form cannot show all that can be wrong
        values["problem"], as_text = str(error), as_text or not (values and file.has_credentials)
    if as_text:
        values |= {"source": None if file.has_credentials else file.text, "version": file.version}
    return render("recipe.html", file=recipe, as_text=as_text, errors={}, **values)


def _saved(site: Site, recipe: str, form: Form, template: str, **values: Any) -> Response:
    if "train" in form:
        return go_to("/run", recipe=recipe, id=site.workspace.enqueue(recipe).id)
    return render(template, "saved", file=recipe, errors={}, is_saved=True, **values)


@router.post("/recipe")
def save(site: TheSite, recipe: str, form: Form) -> Response:
    """Only what was edited is written, so that it can also go on top of another's changes."""
    file, opened = RecipeFile.open(site.workspace.path(recipe)), json.loads(text(form, "opened") or "{}")
    given = {name.removeprefix("set:"): text(form, name).strip() for name in form if name.startswith("set:")}
    edits = {name: value for name, value in given.items() if value != opened.get(name, "")}
    try:
        if edits or file.version != text(form, "version"):
            file.save_texts(edits, text(form, "version"))
    except Changed:
        now = file.texts()
        theirs = {name: now.get(name, "") for name in {*now, *opened} if now.get(name) != opened.get(name)}
        return render("parts/settings.html", file=recipe, errors={}, theirs=theirs, **_fields(file, edits))
    except UserError as error:
        values = _fields(file, edits) | {"opened": text(form, "opened"), "version": text(form, "version")}
        names = [field.name for group in file.groups() for field in group.fields if field.kind != "table"]
        errors = by_setting(str(error), [*(name for name in names if name in edits), *names])
        return render("parts/settings.html", file=recipe, errors=errors, **values)
    return _saved(site, recipe, form, "parts/settings.html", **_fields(RecipeFile.open(file.location), {}))


@router.post("/recipe/text")
def save_text(site: TheSite, recipe: str, form: Form) -> Response:
    file, source = RecipeFile.open(site.workspace.path(recipe)), text(form, "source")
    values = {"file": recipe, "source": source, "version": text(form, "version")}
    try:
        file.save_text(source, text(form, "replacing") or text(form, "version"))
    except Changed:
        return render("parts/source.html", theirs=redacted(file.text), replacing=file.version, **values)
    except UserError as error:
        return render("parts/source.html", problem=str(error), **values)
    return _saved(
        site, recipe, form, "parts/source.html", source=source, version=RecipeFile.open(file.location).version
    )


@router.get("/recipe/plan")
def plan(site: TheSite, recipe: str) -> Response:
    return site.later(
        "Working out what would run",
        lambda listener: site.workspace.plan(recipe, listener),
        lambda outcome: render(
            "parts/plan.html", file=recipe, outcome=outcome, figures=training_figures(outcome)
        ),
    )


@router.get("/recipe/fit")
def fit(site: TheSite, recipe: str) -> Response:
    return site.later(
        "Asking the GPU",
        lambda _: site.workspace.gpu_fit(recipe),
        lambda fit: render("parts/fit.html", fit=fit),
    )
