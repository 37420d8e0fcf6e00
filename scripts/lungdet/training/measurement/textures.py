"""Reads the types of outlined nodules from a table, and fits the rule that tells solid from subsolid ones."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from lungdet.errors import LungdetError
from lungdet.labels.names import ScanNames
from lungdet.labels.tables.columns import WORLD
from lungdet.labels.tables.reading import Table, plain, read_table
from lungdet.measurement.density import Region, TypeRule, type_features
from lungdet.preprocess.reconstruction import resliced
from lungdet.records import Case, Scan
from lungdet.training.measurement.examples import Example

log = logging.getLogger(__name__)

SOLID_TEXTURE = 3.67  # a nodule with a higher rating is solid
MIN_OF_EACH = 10
_PRIOR_NODULES = 1.0  # how hard the rule is pulled towards the one it starts from
_RATINGS = {"solid": 5.0, "partsolid": 3.0, "subsolid": 3.0, "groundglass": 1.0, "nonsolid": 1.0}
_NEEDS = "a column scan_id or name, and a column type or texture"
_TOLERANCE_MM = 2.0
_THICK_SLICE_MM = 5.0


def read_textures(path: Path, cases: Sequence[Case]) -> dict[tuple[str, int], float]:
    """From (scan id, index of the nodule) to its texture on LIDC-IDRI's scale, from 1 (ground glass) to 5 (solid).

    A row means the outlined nodule at its coordinates or, without any, the only outlined nodule of its scan.
    """
    aliases = {"scan_id": ("name", "seriesuid", "file", "image")}
    optional, texts = ("type", "texture", *WORLD), ("scan_id", "type")
    table = read_table(path, ["scan_id"], optional=optional, aliases=aliases, text_columns=texts, needs=_NEEDS)
    if "type" not in table and "texture" not in table:
        raise LungdetError(f"{path} has no types. It needs a header row with {_NEEDS}.")
    places = np.column_stack([_numbers(table, name) for name in WORLD])
    names = ScanNames([case.source for case in cases], Path())
    by_id = {case.source.scan_id: case for case in cases}
    textures: dict[tuple[str, int], float] = {}
    unmatched = []
    for row, (name, rating) in enumerate(zip(table.text("scan_id"), _ratings(table), strict=True)):
        if np.isnan(rating):
            continue
        nodules = [
            (source.scan_id, index)
            for source in names.find_row(name)
            for index in _outlined_at(by_id[source.scan_id], places[row])
        ]
        if len(nodules) > 1:
            raise table.error(row, f"it could mean {len(nodules)} nodules. Give its coordX, coordY and coordZ.")
        if not nodules:
            unmatched.append(table.lines[row])
        elif textures.setdefault(nodules[0], float(rating)) != rating:
            raise table.error(row, "an earlier row gives this nodule another type. Keep one.")
    if not textures:
        raise LungdetError(f"No row of {path} gives the type of an outlined nodule. Check its scan ids and positions.")
    if unmatched:
        log.warning("%s: %d rows match no outlined nodule, the first on line %d.", path, len(unmatched), unmatched[0])
    return textures


def _numbers(table: Table, name: str) -> np.ndarray:
    return table.numbers_or_nan(name) if name in table else np.full(len(table), np.nan)


def _ratings(table: Table) -> np.ndarray:
    """NaN where a row has none."""
    ratings = _numbers(table, "texture")
    for row in np.flatnonzero((ratings < 1) | (ratings > 5)).tolist():
        raise table.error(row, f"texture is {ratings[row]:g}. Give a rating from 1 (ground glass) to 5 (solid).")
    for row, word in enumerate(table.cells.get("type", ())):
        if word and np.isnan(ratings[row]):
            if plain(word) not in _RATINGS:
                raise table.error(row, f"type is '{word}'. Choose from: solid, part-solid, ground-glass.")
            ratings[row] = _RATINGS[plain(word)]
    return ratings


def _outlined_at(case: Case, place_mm: np.ndarray) -> list[int]:
    outlined = [index for index, outline in enumerate(case.outlines) if outline is not None]
    if np.isnan(place_mm).any():
        return outlined
    distances = np.linalg.norm(case.nodules.centres - place_mm, axis=1)
    near = [index for index in outlined if distances[index] <= case.nodules.diameters[index] / 2 + _TOLERANCE_MM]
    return sorted(near, key=lambda index: distances[index])[:1]


def fit_type_rule(examples: Sequence[Example], start: TypeRule) -> TypeRule | None:
    """Both classes weigh the same, so the rule aims at balanced accuracy. None if either has too few nodules."""
    rated = [(one, one.texture <= SOLID_TEXTURE) for one in examples if one.texture is not None]
    subsolid = sum(label for _, label in rated)
    if min(subsolid, len(rated) - subsolid) < MIN_OF_EACH:
        return None
    regions = [(Region.of(scan, one.outline), label) for one, label in rated for scan in _with_thicker_copy(one)]
    typed = [(type_features(region), label) for region, label in regions if region]
    is_subsolid = np.array([label for _, label in typed], bool)
    signed = np.array([features for features, _ in typed]) * np.where(is_subsolid, 1, -1)[:, None]
    weights = 0.5 / np.where(is_subsolid, is_subsolid.mean(), 1 - is_subsolid.mean())

    def loss(rule: np.ndarray) -> float:
        return float(weights @ np.logaddexp(0, -signed @ rule) + _PRIOR_NODULES * np.sum((rule - start) ** 2))

    return TypeRule(*minimize(loss, start).x.round(2).tolist())


def _with_thicker_copy(example: Example) -> tuple[Scan, Scan]:
    """So that the rule learns what thick slices do to a solid nodule."""
    return example.scan, resliced(example.scan, _THICK_SLICE_MM, _THICK_SLICE_MM)
