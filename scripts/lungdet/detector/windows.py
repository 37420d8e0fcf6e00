"""Dividing a volume into the fewest tiles."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """One axis of a window: the network sees `start:stop`, and reports for `own_start:own_stop`."""

    start: int
    stop: int
    own_start: int
    own_stop: int


def windows(
    shape: Sequence[int], limit: Sequence[int], multiple: Sequence[int], halo: Sequence[int]
) -> list[tuple[Span, ...]]:
    """The fewest windows within `limit` whose own parts tile `shape`, each with `halo` voxels of context.

    A limit too small to hold the context is raised to three times the halo.
    """
    return list(itertools.product(*map(_spans, shape, limit, multiple, halo)))


def _spans(length: int, limit: int, multiple: int, halo: int) -> list[Span]:
    # In units of the coarsest stride, so that every window's anchors fall on the same grid.
    cells, context = math.ceil(length / multiple), math.ceil(halo / multiple)
    most = max(limit // multiple, 3 * context)
    if cells <= most:
        return [Span(0, cells * multiple, 0, length)]
    inner = cells - 2 * context  # the two outer windows need no context on their outer side
    count = math.ceil(inner / (most - 2 * context))
    cuts = [0, *(context + inner * n // count for n in range(1, count)), cells]
    return [
        Span(
            max(low - context, 0) * multiple,
            min(high + context, cells) * multiple,
            low * multiple,
            min(high * multiple, length),
        )
        for low, high in itertools.pairwise(cuts)
    ]
