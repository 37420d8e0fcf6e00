"""Converting a key's value from what a command line, JSON or YAML gives. A ValueError says what it must be."""

import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NewType, get_args, get_origin

from lungdet.errors import suggest

POSITIVE, SHARE, NOT_NEGATIVE = (1e-30, math.inf), (0, 0.9), (0, math.inf)
Switch = NewType("Switch", str)  # for an optional network: ON, OFF, "shipped" or a weights file
ON, OFF = Switch("on"), Switch("off")
FileList = NewType("FileList", str)  # one name, or several with commas between them
# Each of these may also be AUTO.
Spacing = NewType("Spacing", tuple)
Window = NewType("Window", tuple)
Anchors = NewType("Anchors", tuple)
AUTO = "auto"
SPACING_MM, HU_RANGE = (0.01, 30.0), (-32768, 32767)
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), ON) | dict.fromkeys(("false", "no", "off", "0", "none"), OFF)


def convert(value: Any, kind: Any, within: tuple[float, float] | None) -> Any:
    """`value` as the type `kind`. A number must lie `within` the two limits."""
    if kind in (Spacing, Window, Anchors):
        read = {Spacing: _spacing, Window: _window, Anchors: _anchors}[kind]
        return AUTO if value == AUTO else read(value)
    if kind is FileList and isinstance(value, list | tuple) and value:
        return ",".join(convert(item, str, None) for item in value)
    if get_origin(kind) is tuple:
        return _items(value, get_args(kind), within)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise ValueError(f"one of {', '.join(get_args(kind))}.{suggest(str(value), get_args(kind))}")
        return value
    if kind is bool:
        truth = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
        if str(value).lower() not in truth:
            raise ValueError("True or False.")
        return truth[str(value).lower()]
    if kind is Switch and str(value).lower() in _SWITCH_WORDS:
        return _SWITCH_WORDS[str(value).lower()]
    if kind in (int, float):
        return _number(value, kind, within or (-math.inf, math.inf))
    is_device = type(value).__module__ == "torch" and type(value).__name__ == "device"
    if isinstance(value, bool) or not (isinstance(value, str | os.PathLike | int | float) or is_device) or value == "":
        raise ValueError("a path." if kind is Path else "a name.")
    return Path(str(value)).expanduser() if kind is Path else str(value)


def _items(value: Any, kinds: tuple, within: tuple[float, float] | None) -> tuple:
    if isinstance(value, str):
        value = value.strip("[]()").split(",")
    if kinds[1] is not Ellipsis and not (isinstance(value, list | tuple) and len(value) == len(kinds)):
        raise ValueError("three whole numbers, such as 64,64,64.")
    if not isinstance(value, list | tuple):
        raise ValueError("a list of names, such as a,b.")
    items = [item.strip() if isinstance(item, str) else item for item in value]
    return tuple(convert(item, kinds[0], within) for item in items)


def _numbers(value: Any, within: tuple[float, float]) -> tuple:
    """Lists of numbers, nested to any depth, as tuples. Text is read as JSON, with or without the outer brackets."""

    def nested(item: Any) -> Any:
        return tuple(map(nested, item)) if isinstance(item, list | tuple) else _number(item, float, within)

    if isinstance(value, str):
        text = re.sub(r"(?<!\d)\.(?=\d)", "0.", value).translate(str.maketrans("()", "[]")).strip()
        value = json.loads(f"[{text}]")
        value = value[0] if len(value) == 1 and isinstance(value[0], list) else value
    found = nested(value.tolist() if hasattr(value, "tolist") else value)
    return found if isinstance(found, tuple) else (found,)


def _is_flat(numbers: tuple, *counts: int) -> bool:
    return len(numbers) in counts and all(isinstance(number, float) for number in numbers)


def _spacing(value: Any) -> tuple:
    with suppress(ValueError):
        if _is_flat(sides := _numbers(value, SPACING_MM), 1, 3):
            return sides * (3 // len(sides))
    raise ValueError("auto, or one or three numbers of mm from {:g} to {:g}, such as 0.7,0.7,2.".format(*SPACING_MM))


def _window(value: Any) -> tuple:
    with suppress(ValueError):
        if _is_flat(ends := _numbers(value, HU_RANGE), 2) and ends[0] < ends[1]:
            return ends
    raise ValueError("auto, or a lower and a higher HU value, such as -1024,400.")


def _anchors(value: Any) -> tuple:
    """Three sides for each anchor. They may be listed level by level, as the weights store them."""
    with suppress(ValueError):
        items = _numbers(value, POSITIVE)
        if all(isinstance(level, tuple) and all(isinstance(size, tuple) for size in level) for level in items):
            items = sum(items, ())
        sizes = tuple(size if isinstance(size, tuple) else (size,) * 3 for size in items)
        if sizes and all(_is_flat(size, 3) for size in sizes):
            return sizes
    raise ValueError("auto, or sizes in mm, such as 4,6,9,13,19,28 or [[4,4,6],[9,9,12]].")


def _number(value: Any, kind: type, within: tuple[float, float]) -> Any:
    try:
        number = float(str(value))  # YAML reads 1e-3 as text
    except ValueError:
        number = math.nan
    low, high = within
    if not math.isfinite(number) or not low <= number <= high or (kind is int and not number.is_integer()):
        lower = {POSITIVE[0]: " over 0", -math.inf: ""}.get(low, f" of at least {low:g}")
        upper = "" if high == math.inf else f" and at most {high:g}"
        raise ValueError(f"a {'whole ' if kind is int else ''}number{lower}{upper}.")
    return kind(number)
