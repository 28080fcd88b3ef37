"""What commands print."""

import io
import re
import time

import pytest
from rich.console import Console
from servers import wait_for

from safelight.cli.output.answers import answering
from safelight.cli.output.display import Display
from safelight.configs.units import size_text
from safelight.store.events import Checkpoint, Preview, Progress, Step


def test_a_size_just_under_a_unit_has_no_exponent():
    assert [size_text(size) for size in (999, 999_600.5, 10**6)] == ["999 bytes", "999.6 kB", "1.0 MB"]


def test_an_error_without_a_message_is_named_by_its_type(capsys):
    with pytest.raises(SystemExit), answering(as_json=False):
        raise MemoryError
    assert "Error: MemoryError." in capsys.readouterr().err


def test_the_time_left_leaves_out_the_set_up_before_the_first_step(monkeypatch, capsys):
    display = Display()
    for now, step in ((0, 0), (200, 1), (220, 11)):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        display(Progress(step, 41, stage="train"))
    assert "11/41  2.0 s each  1 min 00 s left" in capsys.readouterr().err


def test_off_a_terminal_a_silent_stage_says_that_it_is_at_work(monkeypatch, capsys):
    monkeypatch.setattr("safelight.cli.output.display._SILENT_SECONDS", 0)
    with Display("caption"):
        assert wait_for(lambda: "caption: at work for" in capsys.readouterr().err, 60)


def test_the_terminal_shows_the_curve_and_the_newest_previews_and_file(monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True, width=100, color_system=None)
    monkeypatch.setattr("safelight.cli.output.display.err", console)
    display = Display("train")
    for step in range(1, 81):
        display(Step(step, 80, 1 - step / 100, stage="train"))
        display(Preview(step, f"[red]grid-{step}.png", "samples", stage="train"))
        display(Checkpoint(step, f"dog-{step}.safetensors", stage="train"))
    console.print(display._bars)
    shown = console.file.getvalue()
    assert re.search(r"loss +0\.2950  █.*▁\n", shown)
    assert "[red]grid-80.png" in shown and "dog-80.safetensors" in shown and "79" not in shown
