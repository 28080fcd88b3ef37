"""How quickly the browser app answers, and what watching costs a run. It needs chromium.

    python benchmarks/app.py grid live

grid  A page of a scanned dataset's grid: the server's answer, and until Chromium shows its first pictures.
      The median of different pages, for each size of dataset.
live  The time of a miniature's steps with the run's live page open in Chromium, against none.
      In one run, the two take turns. As that is noisy, it also gives the page's own processor time.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import _support  # noqa: F401
import psutil
from browser_app import App, Window, chromium
from scale import RECIPE, write_images

from safelight.api import runs
from safelight.demo import subject

_FIRST_PICTURES = "images => Promise.all(images.slice(0, 10).map((each) => each.decode()))"
_RECIPE = """
model.source = "miniature:sdxl"
datasets = [{ path = "photos" }]
train = { steps = 100000, save_every = 100000, batch_size = 4 }
"""


def grid(app: App, window: Window, args: argparse.Namespace) -> str:
    lines, medians = [], []
    for count in args.images:
        write_images(app.folder / str(count), range(count))
        (app.folder / f"{count}/recipe.toml").write_text(RECIPE)
        began, recipe = time.perf_counter(), f"{count}/recipe.toml"
        (page := window.open("/dataset", recipe=recipe)).locator(".card").first.wait_for()
        scan, answers, shown = time.perf_counter() - began, [], []
        for number in range(2, 2 + args.rounds):
            page.wait_for_load_state("networkidle")
            began = time.perf_counter()
            page.goto(app.url("/dataset", recipe=recipe, page=number), wait_until="domcontentloaded")
            page.locator(".card img").evaluate_all(_FIRST_PICTURES)
            shown.append(time.perf_counter() - began)
            answers.append(page.evaluate("performance.getEntriesByType('navigation')[0].responseEnd") / 1000)
        page.close()
        medians.append((statistics.median(answers), statistics.median(shown)))
        lines.append(
            f"{count:,} images: answered in {medians[-1][0]:.3f} s, shown in {medians[-1][1]:.2f} s "
            f"(the slowest in {max(shown):.2f} s); the first scan took {scan:.1f} s"
        )
    answered, shown_ratio = (last / first for first, last in zip(medians[0], medians[-1], strict=True))
    return "\n      ".join([*lines, f"answered in {answered:.2f}× the time, shown in {shown_ratio:.2f}×"])


def live(app: App, window: Window, args: argparse.Namespace) -> str:
    subject.write_pictures(app.folder / "live/photos")
    (recipe := app.folder / "live/recipe.toml").write_text(_RECIPE)
    address = app.client.post(app.url("/train", recipe="live/recipe.toml")).headers["HX-Redirect"]
    run, page = runs(recipe)[0], window.open("/new")
    next(event for event in run.events() if event.kind == "step" and event.step >= 3)

    def processor_seconds() -> float:
        """Those of the app, and of Chromium."""
        browser = (each for each in psutil.Process().children(recursive=True) if "chrom" in each.name())
        return sum(sum(each.cpu_times()[:2]) for each in (psutil.Process(app.process.pid), *browser))

    def turn(is_watched: bool) -> tuple[float, float]:
        """The seconds of a step, and the share of a core that was spent beside it."""
        page.goto(app.address + address if is_watched else "about:blank")
        time.sleep(args.seconds / 4)  # its loading does not count
        began, spent = time.time(), processor_seconds()
        page.wait_for_timeout(1000 * args.seconds)
        share = max(0, processor_seconds() - spent) / args.seconds
        times = [e.time for e in run.events(follow=False) if e.kind == "step" and e.time > began]
        return (times[-1] - times[0]) / (len(times) - 1), share

    ratios, shares = [], []
    for number in range(args.rounds):
        turns = {each: turn(each) for each in ((True, False) if number % 2 else (False, True))}
        ratios.append(turns[True][0] / turns[False][0] - 1)
        shares.append(turns[True][1] - turns[False][1])
    run.stop()
    error = statistics.pstdev(ratios) / len(ratios) ** 0.5
    return (
        f"{statistics.mean(ratios):+.1%} a step, with a standard error of {error:.1%}; "
        f"the page takes {statistics.median(shares):.1%} of one core"
    )


ROWS = {"grid": grid, "live": live}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=8, help="of each turn in `live`")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        App(Path(folder), {"PREFECT_HOME": f"{folder}/.prefect"}) as app,
        chromium() as browser,
    ):
        for name in args.rows:
            print(f"{name}: {ROWS[name](app, Window(browser, app), args)}", flush=True)


if __name__ == "__main__":
    main()
