"""What commands print."""

import time

import pytest
from servers import wait_for

from safelight.cli.output.answers import answering
from safelight.cli.output.display import Display
from safelight.cli.output.terminal import size_text
from safelight.store.events import Progress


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
