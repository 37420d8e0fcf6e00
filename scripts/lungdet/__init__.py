"""Lung nodule detection in chest CT. docs/python.md lists the Python API, and docs/customising.md the parts."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_API = {
    **dict.fromkeys(("load_model", "Model", "measure"), "api"),
    **dict.fromkeys(("Result", "Findings", "Measurement", "Outline"), "records"),
    "LungdetError": "errors",
}


def __getattr__(name: str) -> Any:
    """Import on first use: torch and MONAI take seconds, which `lungdet score` and `--help` need not wait for."""
    if name in ("ops", "parts"):
        return import_module(f"lungdet.{name}")
    if name in _API:
        return getattr(import_module(f"lungdet.{_API[name]}"), name)
    return getattr(import_module("lungdet.parts"), name)
