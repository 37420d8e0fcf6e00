"""Lung-RADS v2022 for one nodule over time. docs/lung_rads.md says where we decide what the standard leaves open."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from lungdet.measurement.density import GROUND_GLASS, PART_SOLID, SOLID

ORDER = ("1", "2", "3", "0", "4A", "4B")  # by urgency: an incomplete exam must not hide a suspicious nodule
# For each row of the standard: the sizes in mm from which the next category applies, and the categories.
_TABLE = {
    "solid at baseline": ((6, 8, 15), ("2", "3", "4A", "4B")),
    "solid and new": ((4, 6, 8), ("2", "3", "4A", "4B")),
    "solid and growing": ((8,), ("4A", "4B")),
    "small part-solid at baseline": ((), ("2",)),
    "small part-solid and new": ((), ("3",)),
    "part-solid at baseline, solid part": ((6, 8), ("3", "4A", "4B")),
    "part-solid and new, solid part": ((4,), ("4A", "4B")),
    "new or growing solid part": ((4,), ("4A", "4B")),
    "non-solid at baseline": ((30,), ("2", "3")),
    "non-solid and new": ((30,), ("2", "3")),
    "non-solid and growing": ((30,), ("2", "3")),
}
_SMALL_PART_SOLID_MM, GROWTH_MM = 6.0, 1.5
_YEAR_DAYS = 400  # appointments slip, so each interval has some slack
# A stable nodule's category: the next one, after how many days, and at which CT.
_STEP_DOWN = {"3": ("2", 150, "6-month"), "4A": ("3", 75, "3-month")}


class Size(NamedTuple):
    """The mean of the long and the short axis, of the whole nodule and of its solid part."""

    type: str
    total_mm: float
    solid_mm: float


class Rating(NamedTuple):
    """A category, and the rule that gave it."""

    category: str
    rule: str


class Observation(NamedTuple):
    """A nodule at one visit."""

    day: int
    size: Size
    before: Size | None = None  # at the last observation. None at the first, and where the change is not known
    is_new: bool = False
    has_volume_grown: bool = False  # it can double before the axes have risen by 1.5 mm


def rate(history: Sequence[Observation]) -> list[Rating]:
    """A rating for each observation."""
    ratings: list[Rating] = []
    rated_on = 0  # the day from which the present category has held
    grew_at = 0  # the index of the last observation with growth, which does not count again
    for index, now in enumerate(history):
        if now.before is None:
            found = [_by_size(now.size, "and new" if now.is_new else "at baseline")]
            grew_at = index
        else:
            found = _growth(history[grew_at : index + 1])
            if found:
                grew_at = index
            found += _past_threshold(now.before, now.size)
        carried = [_carried(ratings[-1], now, now.day - rated_on, bool(found))] if ratings else []
        best = worst([*found, *carried])
        if best in found or best.category != ratings[-1].category:
            rated_on = now.day
        ratings.append(best)
    return ratings


def at_baseline(size: Size) -> Rating:
    """For a nodule without a history."""
    return _by_size(size, "at baseline")


def worst(ratings: Sequence[Rating]) -> Rating:
    """The first of the most urgent."""
    return max(ratings, key=lambda rating: ORDER.index(rating.category))


def tenths(size_mm: float) -> int:
    """Halves round up, from the two decimals that the tables show."""
    return (round(100 * size_mm) + 5) // 10


def _row(name: str, size_mm: float) -> Rating:
    limits, categories = _TABLE[name]
    size_mm = tenths(size_mm) / 10
    step = bisect_right(limits, size_mm)
    if not limits:
        bounds = f"under {_SMALL_PART_SOLID_MM:g} mm"
    elif step == 0:
        bounds = f"under {limits[0]} mm"
    elif step == len(limits):
        bounds = f"{limits[-1]} mm or more"
    else:
        bounds = f"{limits[step - 1]} to under {limits[step]} mm"
    return Rating(categories[step], f"{name}: {size_mm} mm ({bounds})")


def _by_size(size: Size, when: str) -> Rating:
    if size.type != PART_SOLID:
        return _row(f"{'solid' if size.type == SOLID else 'non-solid'} {when}", size.total_mm)
    if tenths(size.total_mm) < tenths(_SMALL_PART_SOLID_MM):
        return _row(f"small part-solid {when}", size.total_mm)
    return _row(f"part-solid {when}, solid part", size.solid_mm)


def _growth(history: Sequence[Observation]) -> list[Rating]:
    """The rules of growth that apply to the last observation. All but the first have a size `before`."""
    size, before, day = history[-1].size, history[-1].before, history[-1].day
    assert before is not None
    steps = [(one.size, one.before) for one in reversed(history[1:]) if one.before]
    total = [tenths(now.total_mm) - tenths(then.total_mm) for now, then in steps]
    solid = [tenths(now.solid_mm) - tenths(then.solid_mm) for now, then in steps]
    recent = max(1, sum(day - one.day <= _YEAR_DAYS for one in history[:-1]))

    def has_grown(rises: Sequence[int]) -> bool:
        return max(accumulate(rises)) > tenths(GROWTH_MM)

    found = []
    if has_grown(total[:recent]) and size.type == PART_SOLID:
        found.append(at_baseline(size))  # the standard has a row only for growth of its solid part
    elif has_grown(total[:recent]):
        found.append(_by_size(size, "and growing"))
    was_or_is_subsolid = (before.type, size.type) != (SOLID, SOLID)
    if size.type != GROUND_GLASS and was_or_is_subsolid and (before.type == GROUND_GLASS or has_grown(solid[:recent])):
        found.append(_row("new or growing solid part", size.solid_mm))
    if day - history[-2].day > _YEAR_DAYS:
        found = [Rating(category, f"{rule}, since a scan over 12 months old") for category, rule in found]
    if not found and size.type != GROUND_GLASS and has_grown(total):
        found.append(Rating("4B", f"slow growth: over {GROWTH_MM} mm in {len(history)} scans"))
    return found


def _past_threshold(before: Size, size: Size) -> list[Rating]:
    then, now = at_baseline(before), at_baseline(size)
    if ORDER.index(now.category) <= ORDER.index(then.category):
        return []
    return [Rating(now.category, f"past a size threshold, so rated as {now.rule}")]


def _carried(last: Rating, now: Observation, days: int, has_changed: bool) -> Rating:
    """`days` is for how long `last` has held."""
    if now.has_volume_grown:
        return Rating(last.category, f"was {last.category}, and has grown in volume")
    if has_changed:
        return Rating(last.category, f"was {last.category}, and is not known to be stable")
    if last.category not in _STEP_DOWN:
        return Rating(last.category, f"was {last.category}, and has not grown by over {GROWTH_MM} mm")
    lower, wait_days, name = _STEP_DOWN[last.category]
    if days < wait_days:
        return Rating(last.category, f"was {last.category}, and it is too soon for the {name} CT")
    return Rating(lower, f"was {last.category}, and has not grown by over {GROWTH_MM} mm at the {name} CT")
