"""The folder layouts of the Medical Segmentation Decathlon, nnU-Net, nnDetection and MONAI Label."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lungdet.labels.common import LabelOptions
from lungdet.labels.text import read_json
from lungdet.records import Source
from lungdet.scans.formats import format_suffix, stem
from lungdet.scans.storage import exists, is_folder

DATASET_FILE, DATASTORE_FILE = "dataset.json", "datastore_v2.json"
DATASET_KEYS = ("numTraining", "tensorImageSize", "channel_names", "modalities", "file_ending")


def is_dataset(content: Any) -> bool:
    """Whether JSON is a dataset.json, with or without a list of scans."""
    return isinstance(content, dict) and any(key in content for key in DATASET_KEYS)


def dataset_folder(folder: Path) -> Path | None:
    """The folder that holds imagesTr and labelsTr, if `folder` has that layout."""
    return next((one for one in (folder, folder / "raw_splitted") if is_folder(one / "labelsTr")), None)


def value_names(content: Any) -> dict[int, str]:
    """The "labels" of a dataset.json. nnU-Net 2 gives each name its value, and the others each value its name."""
    if not isinstance(content, dict) or not isinstance(labels := content.get("labels"), Mapping):
        return {}
    regions = sorted(((name, own) for name, own in labels.items() if isinstance(own, list)), key=lambda r: -len(r[1]))
    # A value without a name of its own takes that of its smallest region.
    pairs = [(name, value) for name, values in regions for value in values] + list(labels.items())
    names = {int(key): name for key, name in labels.items() if key.isdecimal() and isinstance(name, str)}
    return names | {int(value): name for name, value in pairs if str(value).isdecimal()}


def described(mask: Path, options: LabelOptions) -> LabelOptions:
    """`options` with the names of a mask's values, if its dataset or MONAI Label's datastore gives them."""
    folders = mask.absolute().parents
    if options.value_names or not format_suffix(mask.name):
        return options
    if folders[0].name in ("labelsTr", "labelsTs"):
        for file in (folder / DATASET_FILE for folder in folders[1:3]):
            if exists(file):
                return replace(options, value_names=value_names(read_json(file)))
    if folders[0].name == "final" and len(folders) > 2 and exists(file := folders[2] / DATASTORE_FILE):
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # only the Slicer plugin stores the names
            info = read_json(file)["objects"][stem(mask.name)]["labels"]["final"]["info"]
            segments = info.get("params", info)["label_info"]
            return replace(options, value_names={int(segment["idx"]): str(segment["name"]) for segment in segments})
    return options


def is_test_scan(source: Source) -> bool:
    """Whether it lies in a dataset's imagesTs, or one folder below that."""
    return "imagesTs" in source.path.parts[-3:-1]


def is_in_dataset(source: Source) -> bool:
    """There every scan has a mask, an empty one if it is healthy."""
    return source.path.parent.name in ("imagesTr", "imagesTs")


def further_channels(sources: Sequence[Source]) -> set[str]:
    """The ids of a dataset's files that are the second or a later channel of a scan."""
    ids = {source.scan_id for source in sources}
    later = (source.scan_id for source in sources if is_in_dataset(source))
    return {name for name in later if re.search(r"_000[1-9]$", name) and f"{name[:-1]}0" in ids}


def is_proposal(file: Path) -> bool:
    """Whether a file is a label of MONAI Label that no one has submitted: it keeps those beside labels/final."""
    tag = file.parent
    if tag.parent.name != "labels" or tag.name == "final":
        return False
    return tag.name == "original" or is_folder(tag.with_name("final"))
