"""Lung nodule detection in chest CT. docs/python.md lists what is public."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {"load_model": "api", "Model": "api", "Result": "records", "Findings": "records", "LungdetError": "errors"}


def __getattr__(name: str) -> Any:
    """Import on first use: torch and MONAI take seconds, which `lungdet score` and `--help` need not wait for."""
    if name == "ops":
        return import_module("lungdet.ops")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'lungdet' has no attribute '{name}'")
    return getattr(import_module(f"lungdet.{_PUBLIC[name]}"), name)
