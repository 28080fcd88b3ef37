"""`safelight ui` as a process, and a Chromium that looks at it."""

import base64
import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from urllib.parse import urlencode, urlsplit

import httpx
import psutil
from project import picture
from servers import wait_for

SECRET = "dummy-secret-of-the-app"
PATIENCE = 240_000  # in milliseconds; a run starts a server and torch, on a machine that may be busy


class App:
    def __init__(self, folder, env=None, command=(sys.executable, "-P", "-m", "safelight.cli")):
        self.folder, self._env, self._command = folder, {**os.environ, **(env or {})}, command
        self._left_behind = []

    def start(self):
        command = [*self._command, "ui", str(self.folder), "--port", "0", "--no-browser"]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=self._env
        )
        self.link = self.process.stdout.readline().strip()
        assert self.link, self.process.stderr.read()
        self.address, self.token = self.link.split("/?token=")
        self.client = httpx.Client(base_url=self.address, timeout=PATIENCE / 1000, trust_env=False)
        self.client.get(self.link).raise_for_status()
        return self

    def url(self, path, **parameters):
        return f"{self.address}{path}?{urlencode(parameters)}"

    def stop(self, how=signal.SIGTERM):
        """Returns what it has printed after its link."""
        self._left_behind += psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(how)
        self.client.close()
        return self.process.communicate(timeout=60)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        for process in self._left_behind:  # the queue's, which would outlive it
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


class Window:
    """A browser's profile. It notes each error in a console, and each request to another host."""

    def __init__(self, browser, app, **options):
        self.context, self.app = browser.new_context(**options), app
        self.context.set_default_timeout(PATIENCE)
        self.errors, self.hosts = [], set()
        self.context.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        self.context.on("weberror", lambda error: self.errors.append(str(error.error)))
        self.context.on("request", lambda request: self.hosts.add(urlsplit(request.url).hostname))

    def open(self, path="/", **parameters):
        page = self.context.new_page()
        page.goto(self.app.url(path, **parameters, token=self.app.token))
        return page


def serious_findings(page):
    """Those of axe, in light and in dark."""
    from axe_playwright_python.sync_playwright import Axe

    found = []
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        violations = Axe().run(page).response["violations"]
        found += [
            (scheme, each["id"], each["nodes"][0]["html"])
            for each in violations
            if each["impact"] in ("serious", "critical")
        ]
    return found


def png(seed, size=(64, 64)):
    picture(seed, size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def zipped(entries):
    """Each entry is a name or a `ZipInfo`, with its content."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return file.getvalue()


_DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, content] of Object.entries(files))
        dataTransfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def drop(page, files):
    page.evaluate(_DROP, {name: base64.b64encode(content).decode() for name, content in files.items()})


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def download(page, element):
    """The bytes that a click on it saves."""
    with page.expect_download() as waiting:
        element.click()
    return waiting.value.path().read_bytes()


def expect_pictures(page):
    """There are some, and each loads as more than a placeholder, which would be 300 wide."""
    are_whole = """images => images.length > 0 && images.every(
        (each) => ((each.loading = "eager"), each.complete && ![0, 300].includes(each.naturalWidth)))"""
    wait_for(lambda: page.locator("main img").evaluate_all(are_whole), PATIENCE / 1000)


def expect_finish(page):
    """It fits a phone's width, and has no serious fault of accessibility."""
    usual = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    too_wide = """() => [...document.querySelectorAll("main *:not(.scroll *)")]
        .findLast((each) => each.getBoundingClientRect().right > innerWidth)?.outerHTML"""
    assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.evaluate(too_wide)
    page.set_viewport_size(usual)
    assert not serious_findings(page)
