import contextlib
import functools
import re
import socket
import stat
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from browser_app import SECRET, Window, drop, follow, png, press, zipped
from fake_worker import FakeWorker
from playwright.sync_api import expect

from safelight.api import runs
from safelight.api.datasets.uploads import MOST_BYTES, MOST_FILE_BYTES, MOST_FILES
from safelight.web import site
from safelight.web.screens import dataset, recipe, results, start
from safelight.web.screens import runs as runs_screen

pytestmark = pytest.mark.slow
ROUTES = [
    ("GET", "/static/app.js"),
    ("GET", "/htmx.js"),
    *(
        (method, route.path)
        for module in (site, start, dataset, recipe, runs_screen, results)
        for route in module.router.routes
        for method in route.methods
    ),
]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_listens_on_loopback_and_every_route_needs_the_token_host_and_origin(app):
    listening = (
        each for each in psutil.Process(app.process.pid).net_connections() if each.status == "LISTEN"
    )
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
    assert len(ROUTES) > 30
    with httpx.Client(base_url=app.address, trust_env=False) as stranger:
        for method, path in ROUTES:
            assert stranger.request(method, path).status_code == 401, path
            assert stranger.request(method, path, params={"token": "é"}).status_code == 401, path
            for header in ({"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "null"}):
                cookie = {"Cookie": "; ".join(f"{n}={v}" for n, v in app.client.cookies.items())}
                assert stranger.request(method, path, headers=header | cookie).status_code == 403, path
        assert stranger.get("/", headers=cookie).status_code == 200


def test_a_browser_without_the_link_or_by_another_name_is_refused(browser, app):
    page = Window(browser, app).context.new_page()
    assert page.goto(app.address).status == 401
    # Chromium resolves this name to loopback itself, as a rebound name would be.
    assert page.goto(app.link.replace("127.0.0.1", "other.localhost")).status == 403
    assert page.goto(app.link).ok
    assert app.token not in page.evaluate("location.href + document.cookie") + page.content()


def test_a_page_on_another_port_can_neither_read_nor_act(browser, app, filled, tmp_path):
    """To the browser that is the same site, so it sends the cookie along."""
    filled.write()
    train = app.url("/train", recipe=filled.file)
    (tmp_path / "index.html").write_text(f'<form method="post" action="{train}"><button>Win</button></form>')
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other, contextlib.ExitStack() as ending:
        threading.Thread(target=other.serve_forever, args=[0.01]).start()
        ending.callback(other.shutdown)
        page = Window(browser, app).open()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        reached = page.evaluate(
            """address => Promise.all([
                fetch(address, {credentials: "include"}).then(() => "fetch", () => null),
                new Promise((done) => Object.assign(new Image(), {
                    src: address + "/static/icon.svg",
                    onload: () => done("image"), onerror: () => done(null)})),
                new Promise((done) => Object.assign(new WebSocket(address.replace("http", "ws")), {
                    onopen: () => done("socket"), onerror: () => done(null)})),
            ])""",
            app.address,
        )
        assert reached == [None, None, None]
        with page.expect_response(train) as answer:
            press(page, "Win")
    assert answer.value.status == 403 and not runs(filled.root / "recipe.toml")


def test_nothing_outside_the_folder_and_its_recipes_is_read_or_written(window, app, filled, tmp_path):
    (tmp_path / "private.txt").write_text("a private note")
    (tmp_path / "other.toml").write_text(filled.write().read_text() + "# a private note\n")
    (filled.root / "linked.toml").symlink_to(tmp_path / "other.toml")
    before = files_in(tmp_path)
    for name in (
        tmp_path / "other.toml",
        f"../../{tmp_path.name}/other.toml",
        f"{filled.root.name}/linked.toml",
    ):
        assert "has no recipe" in app.client.get(app.url("/recipe", recipe=name, as_text=1)).text
    for path in ("/static/%2e%2e/guard.py", f"/files/{tmp_path}/private.txt", "/files/private.txt"):
        assert app.client.get(path).status_code in (400, 404)

    page = window.open("/dataset", recipe=filled.file)
    (field := page.get_by_label("Caption of 00.png")).wait_for()
    (filled.data / "00.txt").unlink()
    (filled.data / "00.txt").symlink_to(tmp_path / "private.txt")
    field.fill("through the link")
    page.keyboard.press("Enter")
    expect(page.locator(".unsaved")).to_contain_text("leads outside")
    other = window.open("/dataset", recipe=filled.file)
    expect(other.locator("#grid > .error")).to_contain_text("leads outside")
    press(other, "Train")
    expect(other.locator("#notice")).to_contain_text("leads outside")
    assert "a private note" not in page.content() + other.content()

    (filled.data / "00.txt").unlink()
    page = window.open("/dataset", recipe=filled.file, show="all")
    drop(page, {"a.zip": zipped({"x.png": png(9), "../../escaped.png": png(9)})})
    expect(page.locator("#notice")).to_contain_text("would lie outside the dataset")
    (link := zipfile.ZipInfo("link.txt")).external_attr = (stat.S_IFLNK | 0o777) << 16
    drop(page, {"b.zip": zipped({"x.png": png(9), link: str(tmp_path / "private.txt")})})
    expect(page.locator("#notice")).to_contain_text("holds a link")
    (filled.data / "away").symlink_to(tmp_path)
    drop(page, {"c.zip": zipped({"x.png": png(9), "away/y.png": png(9)})})
    expect(page.locator("#notice")).to_contain_text("leads outside")
    assert files_in(tmp_path) == before and not (filled.data / "x.png").exists()


def test_uploads_past_the_stated_limits_are_refused_whole(window, app, filled):
    filled.write()
    before, page = files_in(filled.data), window.open("/dataset", recipe=filled.file)
    expect(page.locator(".drop")).to_contain_text("up to 2,000 files and 4 GB at a time, 200 MB each")
    many = {f"{number}.png": b"x" for number in range(MOST_FILES + 1)}
    for files, words in [
        (many, "up to 2,000 files"),
        ({"many.zip": zipped(many)}, "Copy more into the folder yourself"),
        ({"bomb.zip": zipped({"a.png": png(9), "b.png": bytes(MOST_FILE_BYTES + 1)})}, "larger than 200 MB"),
    ]:
        drop(page, files)
        expect(page.locator("#notice")).to_contain_text(words)
    address = app.url("/dataset/add", recipe=filled.file, token=app.token)
    assert app.client.post(address, files=[("files", each) for each in many.items()]).status_code == 413
    parts = urlsplit(address)
    with socket.create_connection((parts.hostname, parts.port)) as connection:  # it answers before the body
        head = f"POST {parts.path}?{parts.query} HTTP/1.1\r\nHost: {parts.netloc}\r\n"
        connection.sendall(f"{head}Content-Length: {2 * MOST_BYTES}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert files_in(filled.data) == before


def test_captions_names_and_prompts_stay_text_and_credentials_stay_away(window, project):
    markup = """</textarea>"'><b id=planted>`<b id=planted>`{{ 7 * 191 }}"""
    name = "\"'><b id=planted>&amp;.png"
    project.add_image(name, 0, markup)
    project.add_image("key.png", 1, f"a slip: {SECRET}")
    (project.data / f"broken {name}").write_text("no image")
    project.worker = FakeWorker
    project.set(model={"source": "miniature:sd15"}, scan={"max_skipped": 0.5}, evaluate={"prompts": [markup]})
    project.run()
    page = window.open("/dataset", recipe=project.file)
    expect(page.get_by_label(f"Caption of {name}")).to_have_value(markup)

    def check(shown):
        expect(page.locator("main")).to_contain_text(shown)
        assert not page.locator("#planted").count() and SECRET not in page.content()
        assert not re.search(r"\b1337\b", page.inner_text("main"))

    check(f"broken {name}")
    page.get_by_text("Find and replace in captions").click()
    page.get_by_label("Find", exact=True).fill("b")
    page.get_by_label("Replace with").fill(markup)
    press(page, "Preview")
    check("Replace in 1 caption")
    for screen, shown in [("Recipe", "2 steps"), ("Results", markup), ("Runs", "done"), ("test", "Done")]:
        follow(page, screen)
        check(shown)

    recipe = project.write(autocaption={"endpoint": "http://me:hunter2hunter2@127.0.0.1:9/v1"})
    recipe.write_text(f"{recipe.read_text()}# {SECRET}\n")
    for path, more in [
        ("/", {}),
        ("/recipe", {}),
        ("/recipe", {"as_text": 1}),
        ("/dataset", {}),
        ("/runs", {}),
    ]:
        text = window.context.request.get(window.app.url(path, recipe=project.file, **more)).text()
        assert "Safelight" in text and "hunter2" not in text and SECRET not in text, path
