"""How near a quantized block's LoRA gradients are to bfloat16's, at full width with random weights.

python benchmarks/quantization.py [sdxl flux ...]
"""

from __future__ import annotations

import sys

import _support  # noqa: F401
from quantized_blocks import ONE_BLOCK, block_cosine

from safelight.trainer.weights.quantized import LAYERS

if __name__ == "__main__":
    for name in sys.argv[1:] or ONE_BLOCK:
        print(name, *(f"{kind} {block_cosine(name, kind):.4f}" for kind in LAYERS), flush=True)
