"""The keys in a MONAI config: reading them as the user wrote them, and giving `@key` the value in use."""

import logging
import os
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigExpression, ConfigParser

from lungdet.config.ids import split_ids, used_by
from lungdet.devices import choose_device
from lungdet.errors import LungdetError, root_cause
from lungdet.key_values import AUTO
from lungdet.settings import KEYS, Settings, check_value, is_text, restore_hashes

log = logging.getLogger(__name__)

_PLANNED = ("epochs", "learning_rate", "patch_size", "insertion", "mining_interval")
_OF_RECIPE = {"spacing": "spacing_mm", "window_hu": "window_hu", "anchors": "anchors_mm", "domain": "domain"}
# How the configs say "the default". A key with such a value counts as not given.
DERIVED: dict[str, Any] = {
    "ckpt_dir": "$@bundle_root + '/models'",
    "output_dir": "$@bundle_root + '/eval'",
    "device": {"_target_": "lungdet.choose_device"},
    **{name: f"$@plan.{name}" for name in _PLANNED},
    **{name: f"$@recipe.{field}" for name, field in _OF_RECIPE.items()},
}
_DERIVED_FROM = dict.fromkeys(_PLANNED, "plan") | dict.fromkeys(_OF_RECIPE, "recipe")  # the others: bundle_root


def literal(text: str | Path) -> str:
    """An expression for `text` that MONAI cannot mistake for a reference, a macro or an id."""
    return "$" + repr(str(text)).replace("#", r"\x23").replace("@", r"\x40").replace("%", r"\x25")


def given_keys(parser: ConfigParser) -> list[str]:
    """The keys that have a value in the config, other than their entry in `DERIVED`."""
    config = parser.get()
    return [name for name in KEYS if name in config and (name not in DERIVED or config[name] != DERIVED[name])]


def resolve_keys(parser: ConfigParser) -> Settings:
    """Check every key, and make each reference to one give the value in use."""
    config = parser.get()
    if not parser.ref_resolver.items:
        parser.parse()
    typed = _command_line()
    values, computed = {}, []
    for name in given_keys(parser):
        value = _as_typed(name, config[name], typed.get(name))
        if _is_computed(parser, name, value):
            computed.append(name)
        else:
            values[name] = check_value(name, value)
            _publish(parser, name, values[name])
    ids = split_ids(config)
    for name in computed:  # after the plain ones, which they may refer to
        if "settings" in used_by(ids, [name], skip=[key for key, value in values.items() if value is not None]):
            raise LungdetError(f"{name} refers to a default that is computed from the keys. Give that value as a key.")
        try:
            value = parser.get_parsed_content(name)
        except (RuntimeError, ValueError) as error:
            raise LungdetError(
                f"{name} is {config[name]}, which MONAI could not evaluate ({root_cause(error)}). "
                "If it is a path, put ./ before it."
            ) from None
        if isinstance(value, str) and "::" in str(config[name]):
            value = restore_hashes(value)
        values[name] = check_value(name, value)
        _publish(parser, name, values[name])

    if isinstance(max_epochs := parser.get("train#trainer#max_epochs"), int):  # as hosts set the length
        if values.get("epochs") not in (None, max_epochs):
            log.warning("train#trainer#max_epochs is %d, so epochs is not used.", max_epochs)
        values["epochs"] = max_epochs
    settings = Settings.of(values)
    for name in KEYS:
        _publish(parser, name, getattr(settings, name))
    if "plan" in config:  # it rounds a given size up
        _defer(parser, "patch_size")
    return settings


def _publish(parser: ConfigParser, name: str, value: Any) -> None:
    is_open = value is None or (name in _OF_RECIPE and value == AUTO)
    if is_open and name in DERIVED and _DERIVED_FROM.get(name, "bundle_root") in parser:
        _defer(parser, name)
        return
    if name == "device":
        value = choose_device(value)
    elif isinstance(value, Path):  # the zoo's configs have strings and lists
        value = str(value)
    elif isinstance(value, tuple):
        value = list(value)
    parser.ref_resolver.resolved_content[name] = value


def _defer(parser: ConfigParser, name: str) -> None:
    """Have MONAI compute the key when something refers to it."""
    parser.ref_resolver.resolved_content.pop(name, None)
    parser.ref_resolver.items[name] = ConfigExpression(DERIVED[name], id=name, globals=parser.globals)


def _is_computed(parser: ConfigParser, name: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_computed(parser, name, item) for item in value)
    if not isinstance(value, str) or not value.startswith(("$", "@")):
        return isinstance(value, dict)
    names_nothing = value.startswith("@") and value[1:] not in parser and value[1:] not in KEYS
    return not (is_text(name) and (os.path.lexists(value) or names_nothing))


def _command_line() -> dict[str, str]:
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return {flag[2:].replace("-", "_"): text for flag, text in pairwise(words) if flag.startswith("--")}


def _as_typed(name: str, value: Any, typed: str | None) -> Any:
    """Fire reads 2024_01 as a number and scan#1.nii as scan, and keeps the original nowhere but in sys.argv."""
    if not is_text(name) or value is None:
        return value
    if typed and typed[0] not in "'\"[":
        parsed = DefaultParseValue(typed)
        if isinstance(parsed, str):
            parsed = ConfigParser.resolve_relative_ids(name, parsed)
        if value == parsed:
            return typed
    if isinstance(value, list | tuple):
        return [_as_typed(name, item, None) for item in value]
    if isinstance(value, str) and not value.startswith(("$", "@")):
        return restore_hashes(value)
    return value
