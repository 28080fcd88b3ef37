"""The tensor names in other trainers' LoRA files, brought to one spelling."""

from __future__ import annotations

import re
from collections.abc import Collection

from ...configs.errors import UserError

DOWN, UP, ALPHA = ".lora_down.weight", ".lora_up.weight", ".alpha"
FACTORS = ".lokr_w1", ".lokr_w2"
"""A LoKr's. Either may instead be the product of two tensors, whose names go on with `_a` and `_b`."""
_SPELLINGS = (
    (r"^lycoris_", "lora_unet_"),  # SimpleTuner's, with diffusers' names
    (r"(?<=\.lokr_w[12])(_[ab])?\.default$", r"\1"),
    (r"^base_model\.model\.", ""),  # PEFT's own files
    (r"\.processor\.to_out_lora\b", ".to_out.0.lora"),  # diffusers' attention processors
    (r"(\.processor)?\.(to_[qkv])_lora\b", r".\2.lora"),
    (r"(?<=\.self_attn)\.to_(q|k|v|out)(?:_lora|\.lora)\b", r".\1_proj.lora"),
    (r"(\.lora(_linear_layer)?)?(\.down\.weight)?\.alpha$", ALPHA),
    (r"\.(lora_A(\.\w+)?|lora(_linear_layer)?\.down)\.weight$", DOWN),
    (r"\.(lora_B(\.\w+)?|lora(_linear_layer)?\.up)\.weight$", UP),
)
_OTHER_KINDS = {
    "LoKr with Tucker decomposition": r"\.lokr_t2",
    "LoHa": r"\.hada_",
    "DoRA": r"\.dora_scale|\.lora_magnitude_vector|\.magnitude$",
    "OFT": r"\.oft_",
    "GLoRA": r"\.[ab][12]\.weight$",
    "(IA)³": r"\.on_input$|\.ia3_",
    "LoCon with Tucker decomposition": r"\.lora_mid\.",
    "LoRA with whole differences of weights or biases": r"\.diff(_b)?$|\.[wb]_norm$",
}


def lora_names(
    names: Collection[str], location: object, setting: str, wanted: str = "LoRA"
) -> dict[str, str]:
    """Each tensor's own name, by one in kohya's spelling. `wanted` is LoRA or LoKr; others are refused."""
    for kind, pattern in _OTHER_KINDS.items():
        if any(re.search(pattern, name) for name in names):
            raise UserError(
                f"{setting}: {location} is a {kind}, and only a plain {wanted} can be used. "
                "Use one, or merge this file into the base model and train on that."
            )
    found = {}
    for name in (name for name in names if not name.startswith("bundle_emb.")):
        spelt = name
        for pattern, replacement in _SPELLINGS:
            spelt = re.sub(pattern, replacement, spelt)
        found[spelt] = name
    held = {
        "LoRA": any(name.endswith(DOWN) for name in found),
        "LoKr": any(FACTORS[0] in name for name in found),
    }
    if not held[wanted]:
        if setting == "method.init" and (other := next(filter(held.get, held), None)):
            raise UserError(f'{setting}: {location} is a {other}. Set method.kind = "{other.lower()}".')
        raise UserError(f"{setting}: {location} holds no {wanted}. Give a kohya or diffusers {wanted} file.")
    return found
