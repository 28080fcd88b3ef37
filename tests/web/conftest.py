import re
import shutil

import pytest
from browser_app import SECRET, App, Window, chromium
from project import Project


@pytest.fixture(scope="session")
def app(tmp_path_factory, prefect_server):
    """One for many tests, each of which has a project of its own in it."""
    folder = tmp_path_factory.mktemp("app") / "projects"
    with App(folder, {"PREFECT_API_URL": prefect_server, "AWS_SECRET_ACCESS_KEY": SECRET}) as running:
        yield running


@pytest.fixture
def project(app, request):
    own = Project(app.folder / re.sub(r"\W", "_", request.node.name)[-50:])
    own.set(model={"source": "miniature:flux"})
    own.file = f"{own.root.name}/recipe.toml"
    yield own
    shutil.rmtree(own.root, ignore_errors=True)


@pytest.fixture
def browser():
    if not shutil.which("chromium"):
        pytest.skip("it needs chromium")
    with chromium() as started:  # not for longer, as Playwright's event loop would be in Prefect's way
        yield started


@pytest.fixture
def window(browser, app):
    yield (opened := Window(browser, app))
    assert not opened.errors
    assert opened.hosts <= {"127.0.0.1"}
