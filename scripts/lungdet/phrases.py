"""Counts, scores and lists as messages and reports give them."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    """Such as "1 scan" or "1,200 scans"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def score_text(score: float | None) -> str:
    """The one form in which people read a score or a threshold."""
    return "\N{EN DASH}" if score is None else f"{score:.3f}"


def named(names: Sequence[str], limit: int = 5) -> str:
    """The first few names in quotes, and how many more there are."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(f"'{name}'" for name in names[:limit]) + rest
