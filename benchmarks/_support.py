"""Importing this lets a benchmark use the helpers that it shares with the tests."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
