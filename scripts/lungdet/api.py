"""Detection from Python."""

import logging
import os
from typing import Any

from numpy.typing import ArrayLike

from lungdet.errors import LungdetError, root_cause
from lungdet.inference.images import load_image
from lungdet.inference.pipeline import Pipeline
from lungdet.records import Result
from lungdet.settings import Settings
from lungdet.tasks.networks import default_pipeline
from lungdet.tasks.running import check_keys

log = logging.getLogger(__name__)


class Model:
    """A detector that is ready to run. `load_model` makes one."""

    def __init__(self, settings: Settings, pipeline: Pipeline | None = None) -> None:
        self._pipeline = pipeline or default_pipeline(settings)
        recipe = self._pipeline.network.recipe
        self.classes: tuple[str, ...] = recipe.classes
        self.threshold: float | None = self._pipeline.network.operating_threshold(settings.threshold)

    def detect(self, image: Any, affine: ArrayLike | None = None) -> Result:
        """Find the nodules in one scan.

        `image` is a path, a nibabel, SimpleITK or MONAI image, or an array of HU with the `affine` that takes its
        indices to LPS millimetres. A scan that cannot be read raises LungdetError.
        """
        result = self._pipeline(*load_image(image, affine))
        for event in result.events:
            log.warning("%s: %s", result.source.scan_id, event.message)
        return result


def load_model(
    weights: str | os.PathLike | None = None, *, preset: str | os.PathLike | None = None, **keys: Any
) -> Model:
    """The weights in a file, "zoo", or by default those that `lungdet detect` would use.

    `keys` are that command's keys. `preset` is an overlay on configs/inference.json, which a custom network needs.
    """
    keys = {"weights": weights, **keys}
    settings, pipeline = (Settings.of(keys), None) if preset is None else _from_configs(str(preset).split(","), keys)
    for warning in check_keys("detect", settings, keys.keys() & vars(settings).keys()):
        log.warning("%s", warning)
    return Model(settings, pipeline)


def _from_configs(presets: list[str], keys: dict[str, Any]) -> tuple[Settings, Pipeline]:
    from lungdet.config.bundle import BundleConfig
    from lungdet.wiring import make_workflow

    try:
        config = BundleConfig(make_workflow("detect", presets, keys, set_logging=False).parser, "detect")
        settings = config.check()
        if config.overrides("handlers"):
            raise LungdetError("handlers would have no effect: Model.detect runs no engine. Leave them out.")
        return settings, config.build_evaluator().pipeline
    except RuntimeError as error:
        if isinstance(cause := root_cause(error), LungdetError):
            raise cause from None
        raise
