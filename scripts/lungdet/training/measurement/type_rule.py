"""Fits the rule that tells solid from subsolid nodules."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from lungdet.measurement.density import Region, TypeRule, type_features
from lungdet.training.measurement.examples import Example

SOLID_TEXTURE = 3.67  # a nodule with a higher rating is solid
MIN_OF_EACH = 10
_PRIOR_NODULES = 1.0  # how hard the rule is pulled towards the one it starts from


def fit_type_rule(examples: Sequence[Example], start: TypeRule) -> TypeRule | None:
    """Both classes weigh the same, so the rule aims at balanced accuracy. None if either has too few nodules."""
    regions = [(Region.of(one.scan, one.outline), one.texture) for one in examples if one.texture is not None]
    typed = [(type_features(region), texture <= SOLID_TEXTURE) for region, texture in regions if region]
    is_subsolid = np.array([label for _, label in typed], bool)
    if min(is_subsolid.sum(), (~is_subsolid).sum()) < MIN_OF_EACH:
        return None
    signed = np.array([features if label else -features for features, label in typed])
    weights = 0.5 / np.where(is_subsolid, is_subsolid.mean(), 1 - is_subsolid.mean())

    def loss(rule: np.ndarray) -> float:
        return float(weights @ np.logaddexp(0, -signed @ rule) + _PRIOR_NODULES * np.sum((rule - start) ** 2))

    return TypeRule(*minimize(loss, start).x.round(2).tolist())
