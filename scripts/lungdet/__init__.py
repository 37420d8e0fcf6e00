"""Lung nodule detection in chest CT. docs/python.md lists the Python API, and docs/customising.md the parts."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Nothing leaves the machine unless the user asks. These libraries report their use by default.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_API = {
    **dict.fromkeys(("load_model", "Model", "measure", "follow_up"), "api"),
    **dict.fromkeys(("Result", "Findings", "Measurement", "Outline"), "records"),
    "LungdetError": "errors",
}


def __getattr__(name: str) -> Any:
    """Import on first use: torch and MONAI take seconds, which `lungdet score` and `--help` need not wait for."""
    if name in ("ops", "parts"):
        return import_module(f"lungdet.{name}")
    if name in ("engine", "wiring", "monai_label"):
        from lungdet.errors import LungdetError

        raise LungdetError(
            f"lungdet.{name} is from the config files of version 0.1.0, which no longer run. Start from this "
            "version's configs/: CHANGELOG.md has the steps."
        )
    if name in _API:
        return getattr(import_module(f"lungdet.{_API[name]}"), name)
    return getattr(import_module("lungdet.parts"), name)
