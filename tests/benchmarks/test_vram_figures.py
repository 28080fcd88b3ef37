"""The figures that `init` decides by are what `benchmarks/memory.py` calculates today."""

import memory
import pytest
from project import daily

pytestmark = pytest.mark.slow

CASES = {"unquantized": (None, 1), "eight_bits": ("int8", 1), "nf4": ("nf4", 1), "least": ("nf4", 2)}


@pytest.mark.parametrize(
    "case", daily([f"{m} {c}" for m in memory.ARCHITECTURES for c in CASES], "sd15 unquantized")
)
@pytest.mark.thorough
def test_a_declared_figure_covers_the_calculated_one_closely(case):
    name, field = case.split()
    model = memory.Card(name, None, 1, 0).family.model
    declared, peaks = model.family.lora_vram(model), memory.peaks(name, *CASES[field])
    text = peaks.pop("text")
    # SD1 and SD2 share their figures, and SD1 takes a little less.
    slack = 0.7 if name == "sd15" else 0.15
    assert 0 <= getattr(declared, field) - max(peaks.values()) <= slack
    assert field != "unquantized" or 0 <= declared.text - text <= slack
