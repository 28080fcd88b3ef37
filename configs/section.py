"""What every table of a recipe has in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

Count = Annotated[int, Field(ge=1, le=10**9)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=8, le=16384)]
Location = Annotated[str, Field(min_length=1)]
Pixels = Annotated[int, Field(ge=32, le=8192, multiple_of=8)]
Seed = Annotated[int, Field(ge=0, lt=2**62)]
SamplerSteps = Annotated[int, Field(ge=1, le=1000)]
Guidance = Annotated[float, Field(ge=0)]
Precision = Literal["auto", "float32", "bfloat16", "float16"]


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, by names such as `datasets.0.path`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        flat |= (
            flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
        )
    return flat


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("cannot be true or false")
        return value

    def keyed(self, *left_out: str) -> dict[str, Any]:
        """The settings that enter a key. Defaults stay out, so a new setting invalidates no cache."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(left_out))
