"""What commands print."""

import pytest

from safelight.cli.answers import answering
from safelight.cli.terminal import size_text


def test_a_size_just_under_a_unit_takes_that_unit():
    assert [size_text(size) for size in (999, 999_400, 999_600)] == ["999 B", "999 kB", "1 MB"]


def test_an_error_without_a_message_is_named_by_its_type(capsys):
    with pytest.raises(SystemExit), answering(as_json=False):
        raise MemoryError
    assert "Error: MemoryError." in capsys.readouterr().err
