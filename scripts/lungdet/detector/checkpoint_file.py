"""Reading checkpoint.pt in any format, and comparing the run in it with the one that is to resume it."""

from pathlib import Path
from typing import Any

from lungdet.detector.weights import load_tensors
from lungdet.errors import LungdetError

FORMAT_VERSION = 2
KNOWS_CROPS = "knows_crops"  # without this entry, the run treats every crop as a whole scan
_MOST_NAMES = 5
_FIXED_IN_VERSION_1 = {
    "feature_extractor",
    "network_def",
    "loss",
    "optimizer",
    "lr_scheduler",
    "train#random_transforms",
}


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The file's content, migrated to the current format."""
    content = load_tensors(path)
    if content.get("format_version") == 1:
        content = _from_version_1(content)
    if content.get("format_version") != FORMAT_VERSION:
        raise LungdetError(
            f"{path} is not a checkpoint that this lungdet can read. Upgrade lungdet, or move the file away."
        )
    return content


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """There one handler held the state of three, and neither the keys nor the parts were recorded."""
    handlers = dict(content["handlers"])
    if guards := handlers.get("SkipStepHandler"):
        handlers["SkipStepHandler"] = {"recent": guards["recent"]}
        handlers["DivergenceHandler"] = {"losses": guards["epoch_losses"]}
        handlers["RollbackHandler"] = {k: guards[k] for k in ("good", "rollbacks", "searches", "cause", "unresolved")}
    if "BestWeightsHandler" in handlers:  # the run may have finished, so its model.pt needs a copy
        handlers["BestWeightsHandler"] = handlers["BestWeightsHandler"] | {"written": None}
    run = {"keys": {}, "data": {}, "parts": {"layout": "", "digests": {}, "overridden": []}}
    return content | {"format_version": FORMAT_VERSION, "handlers": handlers, "scheduler": None, "run": run}


def require_same_run(path: Path, content: dict[str, Any], identity: dict[str, Any], parts: list[str]) -> None:
    """`parts` are the ids of the parts that have changed, among those that shape the weights."""
    different = [name for name, value in identity.items() if content["identity"].get(name, value) != value]
    if different or parts:
        raise LungdetError(
            f"{path} is from a run with other {', '.join([*different, *parts])}. Resume with the keys, overlays and "
            f"scans that began it, or start a new run from it with --weights {path}."
        )


def changed_parts(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Our own defaults may differ between releases. Across those, only what a user overrode is compared."""
    ids = {*before["overridden"], *now["overridden"]}
    if not before["layout"]:
        return sorted(ids & _FIXED_IN_VERSION_1)
    if before["layout"] == now["layout"]:
        ids |= {*before["digests"], *now["digests"]}
    return sorted(name for name in ids if before["digests"].get(name) != now["digests"].get(name))


def changed_keys_and_data(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A phrase for each difference between the records of two runs."""
    changes = [
        f"{name} was {value} and is now {now['keys'][name]}"
        for name, value in before["keys"].items()
        if now["keys"].get(name, value) != value
    ]
    for subject, earlier in before["data"].items():
        later = now["data"].get(subject, {})
        if names := sorted(name for name in {*earlier, *later} if earlier.get(name) != later.get(name)):
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            changes.append(f"the {subject} changed: {', '.join(names[:_MOST_NAMES])}{more}")
    return changes
