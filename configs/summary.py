"""A recipe's settings as they are shown."""

from __future__ import annotations

from .recipe import Recipe


def main_settings(recipe: Recipe, steps: int) -> dict[str, str]:
    """What people compare runs by, of a recipe with its defaults."""
    train, method, preservation = recipe.train, recipe.method, recipe.output_preservation
    shown = {
        "Rank": method.rank,
        "Factor": method.factor,
        "Alpha": method.alpha and f"{method.alpha:g}",
        "Learning rate": train.learning_rate and f"{train.learning_rate:g}",
        "Schedule": train.schedule + (f", {train.warmup:,} steps of warm-up" if train.warmup else ""),
        "Optimizer": train.optimizer,
        "Steps": f"{steps:,}" + (f", resumed from {train.resume_from:,}" if train.resume_from else ""),
        "Batch size": f"{recipe.global_batch_size}"
        + (f" × {train.accumulation}" if train.accumulation > 1 else ""),
        "Resolution": "{}×{}".format(*recipe.buckets.size),
        "Text encoders": method.text_encoders and "trained",
        "Frozen weights": train.quantization,
        "Trigger": recipe.captions.trigger,
        "Class": preservation.class_word if preservation else recipe.prior and recipe.prior.prompt,
        "Seed": str(recipe.seed),
    }
    return {name: str(value) for name, value in shown.items() if value}
