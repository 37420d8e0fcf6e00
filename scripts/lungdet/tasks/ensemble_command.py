"""The command that detects with a cross-validation's folds, and the overlay that it may need."""

import inspect
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from monai.bundle import ReferenceResolver

from lungdet.config.bundle import BundleConfig
from lungdet.config.ids import components
from lungdet.files import keep_copy, write_text
from lungdet.settings import KEYS, Settings

OVERLAY_FILE = "ensemble_overlay.json"
_NETWORK_IDS = ("feature_extractor", "network_def", "network")
_SCAN_IDS = ("preprocessing", "inferer", "postprocessing")


def detect_command(settings: Settings, config: BundleConfig) -> str:
    """It searches scans as the folds searched their test sets, so that the threshold holds."""
    folder = settings.models.absolute()
    words = ["lungdet", "detect", "--weights", str(folder)]
    keys = {"infer_patch_size": settings.val_patch_size, "window_mode": settings.window_mode}
    for name, value in (keys | {"crop_to_lungs": settings.crop_to_lungs}).items():
        if value != KEYS[name].default:
            words += [f"--{name}", ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    variables = ""
    if overlay := _detection_overlay(config):
        words += ["--preset", _written(folder / OVERLAY_FILE, overlay)]
        if folders := _module_folders(overlay, config):
            variables = f"PYTHONPATH={shlex.quote(os.pathsep.join(folders))} "
    return variables + shlex.join([*words, "--input", "SCANS"])


def _detection_overlay(config: BundleConfig) -> dict[str, Any]:
    """The overridden ids that detection has too, with what they refer to. It would refuse those of training."""
    overlay = {name: config.ids[name] for name in (*_NETWORK_IDS, *_SCAN_IDS) if config.overrides(name)}
    for name in _SCAN_IDS:
        if config.overrides(f"validate#{name}") and name not in _references(config.ids[f"validate#{name}"]):
            overlay[name] = config.ids[f"validate#{name}"]
    waiting = _references(list(overlay.values()))
    while waiting:
        name = waiting.pop()
        if name in KEYS and "detect" not in KEYS[name].metadata["tasks"]:
            overlay[name] = config.build(name)
        elif name in config.ids and name not in {*overlay, *KEYS, *config.defaults}:
            overlay[name] = config.ids[name]
            waiting |= _references(overlay[name])
    if overlay and "imports" in config.ids:
        overlay["imports"] = config.ids["imports"]
    return overlay


def _references(content: Any) -> set[str]:
    return {ReferenceResolver.split_id(name)[0] for name in ReferenceResolver.find_refs_in_config(content, id="part")}


def _written(path: Path, overlay: dict[str, Any]) -> str:
    try:
        text = json.dumps(overlay, indent=2, sort_keys=True) + "\n"
    except TypeError:  # a part was given as a Python object
        return "YOUR_OVERLAY"
    if not path.exists() or path.read_bytes() != text.encode():
        keep_copy(path)
        write_text(path, text)
    return str(path)


def _module_folders(overlay: dict[str, Any], config: BundleConfig) -> list[str]:
    """Where the user's modules were found, unless that is the working folder or they are installed."""
    names = {str(part["_target_"]).partition(".")[0] for _, part in components(overlay)}
    imported = filter(None, map(inspect.getmodule, config.parser.globals.values()))
    names |= {module.__name__.partition(".")[0] for module in imported}
    folders = set()
    for name in names - {"lungdet"}:
        module = sys.modules.get(name)
        for place in getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)]):
            folders.add(Path(place).resolve().parent)
    installed = [Path(prefix).resolve() for prefix in (sys.base_prefix, sys.prefix)]
    return sorted(
        str(folder)
        for folder in folders - {Path.cwd()}
        if folder.name != "site-packages" and not any(folder.is_relative_to(prefix / "lib") for prefix in installed)
    )
