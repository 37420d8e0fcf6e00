"""Training, evaluation, detection and follow-up on phantoms, with nothing to download."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lungdet.scans.phantoms import write_phantoms, write_visits
from lungdet.scoring.froc import RATES
from lungdet.settings import KEYS, Settings

log = logging.getLogger(__name__)

_TRAINING, _VALIDATION = 12, 10
_PATIENT_SEED, _DAYS = 100, (0, 180, 365)


def run(keys: dict[str, Any], run_task: Callable[[str, dict[str, Any]], None]) -> None:
    """Everything goes into `output_dir`; any other key is for training."""
    folder = Settings.of({name: value for name, value in keys.items() if name in KEYS}).output_dir or Path("demo")
    log.info("Making %d phantoms in %s.", _TRAINING + _VALIDATION, folder / "phantoms")
    data_list = write_phantoms(folder / "phantoms", training=_TRAINING, validation=_VALIDATION)
    model = {"ckpt_dir": keys.get("ckpt_dir", str(folder / "models"))}
    model |= {name: keys[name] for name in ("device", "amp", "precision") if name in keys}
    data = {"data_list_file_path": str(data_list), **model}
    training = {"preset": "quick", "cache_dir": str(folder / "cache"), **keys, **data}
    run_task("train", training | {"output_dir": str(folder / "train")})
    run_task("evaluate", data | {"output_dir": str(folder / "evaluate")})
    scan = folder / "phantoms" / f"phantom-{_TRAINING:02d}.nii.gz"
    run_task("detect", model | {"input": str(scan), "output_dir": str(folder / "detect")})
    visits = write_visits(folder / "patient", _PATIENT_SEED, _DAYS)
    patient = {"input": str(visits.parent), "visits": str(visits)}
    run_task("follow_up", model | patient | {"output_dir": str(folder / "follow_up")})
    log.info("A patient with a growing nodule is in %s.", folder / "follow_up" / "report.html")
    sensitivity = json.loads((folder / "evaluate" / "metrics.json").read_text())["sensitivity"][RATES.index(1)]
    log.info("Sensitivity at 1 false positive a scan: %.2f. Open %s.", sensitivity, folder / "evaluate" / "report.html")
