"""The first screen, and the three ways to a new project."""

from __future__ import annotations

from fastapi import APIRouter, Response

from ...api import projects
from ...api.doctor.diagnosis import examine_machine
from ...api.recipes.init import NewRecipe
from ..rendering import go_to, render
from ..site import Form, TheSite, Work, text, uploads
from .runs import listed

router = APIRouter()
_RECENT = 5


@router.get("/")
def start(site: TheSite) -> Response:
    entries = site.workspace.entries()
    return render(
        "start.html", folder=str(site.workspace.folder), entries=entries, runs=listed(entries)[:_RECENT]
    )


@router.get("/machine")
def machine(site: TheSite, again: bool = False) -> Response:
    if again or not site.doctor:
        site.doctor = Work(
            "Checking this machine",
            lambda _: examine_machine(),
            lambda found: render("parts/machine.html", diagnosis=found),
        )
    return site.doctor.answer(0)


@router.post("/demo")
def demo(site: TheSite) -> Response:
    file = site.workspace.file_of(projects.demo_project(site.workspace.folder))
    return go_to("/run", recipe=file, id=site.workspace.enqueue(file).id)


@router.get("/new")
def new() -> Response:
    return render("new.html", models=projects.MODELS)


@router.post("/new")
def create(site: TheSite, form: Form) -> Response:
    folder = projects.project_folder(site.workspace.folder, text(form, "name").strip())
    photos = projects.new_photos(folder, uploads(form, "files", "folder"), text(form, "photos").strip(' "'))
    wishes = (
        text(form, "own_model").strip() or text(form, "model"),
        text(form, "trigger"),
        "autocaption" in form,
    )

    def show(made: NewRecipe) -> Response:
        return render("parts/created.html", notes=made.notes, file=site.workspace.file_of(made.recipe))

    return site.later(
        "Looking at the photos, the model and the GPU",
        lambda listener: projects.new_project(folder, photos, *wishes, listener),
        show,
    )


@router.get("/import")
def import_form() -> Response:
    return render("import.html")


@router.post("/import")
def import_settings(site: TheSite, form: Form) -> Response:
    folder = projects.project_folder(site.workspace.folder, text(form, "name").strip())
    made = projects.imported_project(folder, uploads(form, "settings", "others"), text(form, "command"))
    return render("parts/imported.html", made=made, file=site.workspace.file_of(made.recipe))
