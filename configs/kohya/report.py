"""The account of an import: every option is entered once, as carried over, not needed, or unsupported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .options import flag

# For the others, 0 is how GUIs write that an option is switched off.
_TAKE_ZERO = ("seed", "train.max_grad_norm", "prior.weight")


@dataclass
class ImportReport:
    options: dict[str, Any]
    """The options that are not yet accounted for."""
    settings: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    not_needed: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)

    def put(self, setting: str, value: Any) -> None:
        *tables, name = setting.split(".")
        table = self.settings
        for part in tables:
            table = table.setdefault(part, {})
        table[name] = value

    def carry(self, option: str, setting: str, convert: Callable[[Any], Any]) -> None:
        if option not in self.options:
            return
        given = self.options.pop(option)
        if given is False or given in ("", None) or (given == 0 and setting not in _TAKE_ZERO):
            self.not_needed[option] = "it is off"
            return
        try:
            value = convert(given)
        except (KeyError, ValueError, TypeError, OverflowError):
            self.unsupported[option] = f"the value {given!r} has no equivalent"
            return
        if value == 0 and not isinstance(value, bool) and setting not in _TAKE_ZERO:
            self.not_needed[option] = "it is off"
        else:
            self.put(setting, value)
            self.carried[option] = setting

    def take(self, option: str, setting: str, default: Any = None) -> Any:
        """The value of an option that the caller works into `setting`."""
        if option in self.options:
            self.carried[option] = setting
        return self.options.pop(option, default)

    def is_on(self, option: str, setting: str) -> bool:
        return flag(self.take(option, setting, False))

    def refuse(self, option: str, why: str) -> None:
        self.options.pop(option, None)
        self.carried.pop(option, None)
        self.unsupported[option] = why

    def skip(self, option: str, why: str) -> None:
        if option in self.options or option in self.carried:
            self.options.pop(option, None)
            self.carried.pop(option, None)
            self.not_needed[option] = why
