"""Running a network over a volume of any size, window by window."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from lungdet.detector.architectures import get_architecture
from lungdet.detector.recipe import Recipe
from lungdet.errors import LungdetError, require_choice
from lungdet.ops import AnchorGrid

Predict = Callable[[Tensor], list[tuple[Tensor, Tensor]]]  # from images to each level's logits and box offsets

_BLENDED_OVERLAP = 0.25  # the model zoo's
# A custom network's memory use and receptive field are unknown.
_CUSTOM_WINDOW, _CUSTOM_HALO_STRIDES = 256, 3


@dataclass(frozen=True)
class Span:
    """One axis of a window: the network sees `start:stop`, and reports for `own_start:own_stop`."""

    start: int
    stop: int
    own_start: int
    own_stop: int


@dataclass(frozen=True)
class LevelOutput:
    """One level's head outputs over one part of the volume."""

    level: int
    grid: AnchorGrid
    logits: Tensor
    deltas: Tensor


@dataclass(frozen=True)
class WindowInferer:
    """Divides a volume into windows for the network.

    Args:
        window: The largest window, in voxels; by default the architecture's.
        mode: "tiled" fits the fewest windows to the volume, and takes each anchor from one of them. "blended" is the
            model zoo's way: fixed windows whose overlaps are averaged, and no inexact shortcuts. It applies where
            the output depends on the windows, so never to `compact`.
    """

    window: Sequence[int] | None = None
    mode: str = "tiled"

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, ("tiled", "blended"))

    def blends(self, recipe: Recipe) -> bool:
        """Whether overlapping windows are averaged for this network."""
        depends_on_windows = recipe.custom_network or get_architecture(recipe.architecture).blended_window
        return self.mode == "blended" and bool(depends_on_windows)

    def window_size(self, recipe: Recipe, shrink: int = 1) -> list[int]:
        """The largest window in voxels, with its sides divided by `shrink`."""
        architecture = get_architecture(recipe.architecture)
        default: Sequence[int] = architecture.window
        if self.blends(recipe) and architecture.blended_window:
            default = architecture.blended_window
        if recipe.custom_network:
            default = [min(side, _CUSTOM_WINDOW) for side in default]
        return recipe.padded([max(side // shrink, 1) for side in recipe.padded(self.window or default)])

    def tiles(self, shape: Sequence[int], recipe: Recipe, shrink: int = 1) -> list[tuple[Span, ...]]:
        """The windows of the mode "tiled" for a volume of this shape."""
        halo: Sequence[int] = get_architecture(recipe.architecture).halo
        if recipe.custom_network:
            halo = [max(side, _CUSTOM_HALO_STRIDES * step) for side, step in zip(halo, recipe.strides[-1], strict=True)]
        return windows(shape, self.window_size(recipe, shrink), recipe.multiple, halo)

    def __call__(self, image: Tensor, predict: Predict, recipe: Recipe, shrink: int = 1) -> Iterator[LevelOutput]:
        """`image` is (X, Y, Z). `shrink` divides the window's sides, to save memory."""
        if not self.blends(recipe):
            return _tiled(image, predict, recipe, self.tiles(image.shape, recipe, shrink))
        from monai.inferers import SimpleInferer, SlidingWindowInferer

        window = self.window_size(recipe, shrink)
        fits = image.numel() < math.prod(window)
        inferer = SimpleInferer() if fits else SlidingWindowInferer(window, overlap=_BLENDED_OVERLAP)
        return run_monai_inferer(inferer, image, predict, recipe)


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
    spans = []
    for low, high in itertools.pairwise(cuts):
        start, stop = max(low - context, 0), min(high + context, cells)
        spans.append(Span(start * multiple, stop * multiple, low * multiple, min(high * multiple, length)))
    return spans


def run_monai_inferer(
    inferer: Any, image: Tensor, predict: Predict, recipe: Recipe, at_least: Any = 0
) -> Iterator[LevelOutput]:
    """For any `inferer(inputs, network)`. To it the network returns a tuple: logits and offsets, level by level.

    MONAI centres a volume in a larger window, which moves it off the anchors' grid. Padding to `at_least` avoids that.
    """
    batch = _padded(image, recipe, np.maximum(image.shape, at_least).tolist())
    maps = tuple(inferer(batch, partial(_flat_maps, predict, recipe)))
    grids = zip(recipe.grids(recipe.padded(image.shape)), recipe.grids(batch.shape[2:]), strict=True)
    for level, (grid, whole) in enumerate(grids):
        logits, deltas = (head[0] for head in maps[2 * level : 2 * level + 2])
        if logits.shape[1:] != whole.shape:
            raise LungdetError(
                f"inferer returned a map of shape {tuple(logits.shape[1:])} where {whole.shape} is needed. "
                f"Make its window's sides and steps multiples of {recipe.multiple}."
            )
        x, y, z = grid.shape
        yield LevelOutput(level, grid, logits[:, :x, :y, :z], deltas[:, :x, :y, :z])


def _flat_maps(predict: Predict, recipe: Recipe, images: Tensor) -> tuple[Tensor, ...]:
    if list(images.shape[2:]) != recipe.padded(images.shape[2:]):
        raise LungdetError(
            f"inferer cut a window of {tuple(images.shape[2:])}. Make its sides multiples of {recipe.multiple}."
        )
    return tuple(head.float() for level in predict(images) for head in level)


def _tiled(image: Tensor, predict: Predict, recipe: Recipe, tiles: list[tuple[Span, ...]]) -> Iterator[LevelOutput]:
    for spans in tiles:
        tile = image[tuple(slice(span.start, span.stop) for span in spans)]
        for level, (logits, deltas) in enumerate(predict(_padded(tile, recipe))):
            grid = recipe.grid(level, [span.own_stop for span in spans], [span.own_start for span in spans])
            first = [(span.own_start - span.start) // step for span, step in zip(spans, grid.stride, strict=True)]
            x, y, z = (slice(low, low + cells) for low, cells in zip(first, grid.shape, strict=True))
            yield LevelOutput(level, grid, logits[0, :, x, y, z], deltas[0, :, x, y, z])


def _padded(image: Tensor, recipe: Recipe, shape: Sequence[int] | None = None) -> Tensor:
    x, y, z = (full - side for full, side in zip(recipe.padded(shape or image.shape), image.shape, strict=True))
    return pad(image, (0, z, 0, y, 0, x))[None, None]
