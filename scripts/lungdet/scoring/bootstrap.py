"""Percentile bootstrap confidence intervals, resampled by patient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Estimate:
    """A number or an array with its 95% interval. NaN means undefined."""

    value: np.ndarray
    interval: np.ndarray  # value.shape + (2,)

    def fields(self, name: str) -> dict[str, Any]:
        """`name` and `name_ci` for metrics.json, with None for what is undefined."""
        return {name: to_json(self.value), f"{name}_ci": _bounds(self.interval)}


def to_json(values: ArrayLike) -> Any:
    """Python numbers, with None for what is not finite."""
    return np.where(np.isfinite(values), np.asarray(values, object), np.array(None)).tolist()


def _bounds(interval: np.ndarray) -> Any:
    if interval.ndim > 1:
        return [_bounds(row) for row in interval]
    return interval.tolist() if np.isfinite(interval).all() else None


@dataclass(frozen=True)
class Bootstrap:
    """Every estimate uses the same resamples, so differences between two of them are paired."""

    groups: Sequence[str]  # each scan's patient
    seed: int
    resamples: int

    def estimate(self, statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        """`statistic` takes how many times each scan was drawn. Resamples for which it is NaN are left out."""
        value = np.asarray(statistic(np.ones(len(self.groups))))
        names, group_of_scan = np.unique(self.groups, return_inverse=True)  # sorted: independent of the scans' order
        count = len(names)
        resamples = self.resamples if count > 1 else 0  # those of a single patient would all be the same
        random = np.random.default_rng(self.seed)
        samples = []
        for _ in range(resamples):
            drawn = np.bincount(random.integers(count, size=count), minlength=count)
            sample = statistic(drawn[group_of_scan].astype(np.float64))
            if np.isfinite(sample).all():
                samples.append(sample)
        if not samples:
            return Estimate(value, np.full((*value.shape, 2), np.nan))
        return Estimate(value, np.moveaxis(np.percentile(samples, [2.5, 97.5], axis=0), 0, -1))

    def ratio(self, numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
        """The ratio of two sums over the scans."""
        numerator, denominator = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
        with np.errstate(invalid="ignore"):
            return self.estimate(lambda weights: (weights @ numerator) / (weights @ denominator))
