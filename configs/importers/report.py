"""The account of an import: every option is entered once, as carried over, not needed, or unsupported."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..errors import UserError
from .values import flag, is_off

# For the others, 0 is how GUIs write that an option is switched off.
_TAKE_ZERO = ("seed", "train.max_grad_norm", "prior.weight")
Number = TypeVar("Number", int, float)


@dataclass
class ImportReport:
    options: dict[str, Any]
    """The options that are not yet accounted for."""
    settings: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    not_needed: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tool: str = "sd-scripts"

    def put(self, setting: str, value: Any) -> None:
        *tables, name = setting.split(".")
        table = self.settings
        for part in tables:
            table = table.setdefault(part, {})
        table[name] = value

    def get(self, setting: str) -> Any:
        value: Any = self.settings
        for part in setting.split("."):
            value = (value or {}).get(part)
        return value

    def drop(self, setting: str, why: str) -> None:
        """Take a setting back out, and name the options that it came from."""
        table, _, name = setting.rpartition(".")
        if (value := (self.get(table) or {} if table else self.settings).pop(name, None)) is not None:
            options = [option for option, target in self.carried.items() if target == setting]
            for option in options or [f"{setting} = {value}"]:
                self.refuse(option, why)

    def include(self, part: ImportReport, prefix: str, label: str = "") -> None:
        """Take over the account of a dataset or a prompt, whose settings lie under `prefix`."""
        self.carried |= {label + name: f"{prefix}.{setting}" for name, setting in part.carried.items()}
        self.not_needed |= {label + name: why for name, why in part.not_needed.items()}
        self.unsupported |= {label + name: why for name, why in part.unsupported.items()}

    def account_for_rest(self, not_needed: Mapping[str, str], neutral: Mapping[str, Any]) -> None:
        """`not_needed` has the reasons by names or patterns; `neutral` the values that ask for nothing."""
        for option, value in list(self.options.items()):
            why = next((why for name, why in not_needed.items() if fnmatch.fnmatchcase(option, name)), None)
            if option in neutral and str(value).removesuffix(".0") == str(neutral[option]):
                self.skip(option, "it is off")
            elif why or (is_off(value) and not (option in neutral and value is False)):
                self.skip(option, why or "it is off")
            else:
                self.refuse(option, "it has no equivalent")

    def carry(self, option: str, setting: str, convert: Callable[[Any], Any]) -> None:
        if option not in self.options:
            return
        given = self.options.pop(option)
        if given is False or given in ("", None) or (given == 0 and setting not in _TAKE_ZERO):
            self.not_needed[option] = "it is off"
            return
        try:
            value = convert(given)
        except (KeyError, ValueError, TypeError, OverflowError, AttributeError):
            self.unsupported[option] = f"the value {given!r} has no equivalent"
            return
        if value == 0 and not isinstance(value, bool) and setting not in _TAKE_ZERO:
            self.not_needed[option] = "it is off"
        else:
            self.put(setting, value)
            self.carried[option] = setting

    def take(self, option: str, setting: str, default: Any = None) -> Any:
        """The value of an option that the caller works into `setting`."""
        if option in self.options and is_off(self.options[option]):
            self.not_needed[option] = "it is off"
        elif option in self.options:
            self.carried[option] = setting
        value = self.options.pop(option, None)
        return default if value in (None, "") else value

    def take_number(
        self, convert: Callable[[Any], Number], option: str, setting: str, default: Any = None
    ) -> Number:
        given = self.take(option, setting, default)
        try:
            return convert(given)
        except (ValueError, TypeError, OverflowError):
            kind = "number" if convert is float else "whole number"
            raise UserError(f"{option} is {given!r} in these settings. Make it a {kind}.") from None

    def is_on(self, option: str, setting: str) -> bool:
        return flag(self.take(option, setting, False))

    def refuse(self, option: str, why: str) -> None:
        self.options.pop(option, None)
        self.carried.pop(option, None)
        self.not_needed.pop(option, None)
        self.unsupported[option] = why

    def skip(self, option: str, why: str) -> None:
        if option in self.options or option in self.carried:
            self.options.pop(option, None)
            self.carried.pop(option, None)
            self.not_needed[option] = why


def by_name(reasons: Mapping[str, str]) -> dict[str, str]:
    """From reasons, each with its options' names, to the reason of each name."""
    return {name: why for why, names in reasons.items() for name in names.split()}
