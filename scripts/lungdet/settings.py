"""Every config key: its type, default and meaning. Values are checked here, once, before any work."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from lungdet.errors import LungdetError, suggest
from lungdet.key_values import NOT_NEGATIVE, ON, POSITIVE, SHARE, Anchors, FileList, Spacing, Switch, Window, convert
from lungdet.records import Domain

TRAIN, SEARCHING = ("train",), ("detect", "follow_up")
DETECTING = ("evaluate", *SEARCHING)
SECOND_STAGE, MEASUREMENT = ("train_second_stage",), ("train_measurement",)
TRAINING = (*TRAIN, *SECOND_STAGE, *MEASUREMENT)
PLANNING = ("check", *TRAIN)
MODEL = (*TRAIN, *DETECTING)
DETECTOR = (*MODEL, *SECOND_STAGE)
MEASURING = (*DETECTING, "measure")
NETWORKS = (*TRAINING, *MEASURING)
LABELS = ("check", *TRAINING, "evaluate", "measure", "score")
FOLLOWED_LABELS = (*LABELS, "follow_up")
ALL = ("check", *NETWORKS, "score")
Size = tuple[int, int, int]
_FROM_DATA = "auto; when fine-tuning, the weights'"
WEIGHTS_FILE, SPLIT_FILE, CHECKPOINT_FILE = "model.pt", "split.json", "checkpoint.pt"  # in ckpt_dir
_PACKAGE = Path(__file__).resolve().parent
BUNDLE = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]  # in a wheel, or in a clone


def key(
    default: Any, tasks: tuple[str, ...], meaning: str, within: tuple[float, float] | None = None, *, shown: str = ""
) -> Any:
    """`shown` describes a default that depends on other keys."""
    return field(default=default, metadata={"tasks": tasks, "meaning": meaning, "within": within, "shown": shown})


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keys of one run."""

    bundle_root: Path = key(Path(), ALL, "The folder that ckpt_dir and output_dir default into")
    input: Path | None = key(None, (*SEARCHING, "measure", "review"), "A scan, a DICOM folder or a folder of either; "
                             "instead of a data list. For review: where the scans have moved")
    dataset_dir: Path | None = key(None, ALL, "The folder of scans", shown="the data list's folder")
    data_list_file_path: Path | None = key(None, ALL, "A data list in the model zoo's form")
    visits: Path | None = key(None, ALL, "A table of each scan's patient, and its date or day", shown="the headers'")
    identify: bool = key(False, (*TRAIN, *MEASURING), "Write the PatientID and the study date into the results")
    series: Literal["all", "best"] | None = key(None, SEARCHING, "Search every series, or only the best of each study",
                                                shown="all; follow_up: best")
    extra_data_lists: tuple[str, ...] = key((), TRAINING, "More data lists, with their own labels")
    annotations: Path | None = key(None, (*FOLLOWED_LABELS, "review"), "A spreadsheet, a label file or a folder of "
                                   "label files. For review: one that was begun in a spreadsheet")
    excluded: Path | None = key(None, LABELS, "Findings that are neither nodule nor background, in the same forms")
    unlisted: Literal["healthy", "unlabelled"] = key("healthy", LABELS, "What a scan without an annotation is, if "
                                                     "every label is read and has its scan")
    min_readers: int | None = key(None, FOLLOWED_LABELS, "How many readers must mark a nodule; with fewer it is "
                                  "excluded", (1, math.inf), shown="3 where four read each scan, else 1")
    structures: tuple[str, ...] | None = key(None, FOLLOWED_LABELS,
                                             "The names of the structures or segments that are nodules")
    coordinates: Literal["lps", "ras", "voxel"] | None = key(
        None, FOLLOWED_LABELS, "The convention of the labels' coordinates", shown="as the file says, else lps")
    section: Literal["validation", "testing"] | None = key(None, (*MEASURING, "score"), "The data list's section",
                                                           shown="validation, else testing")
    predictions: Path | None = key(None, ("score",), "Detections to score: LUNA16's CSV or the model zoo's JSON")
    scans: Path | None = key(None, ("score",), "A file of the scan ids that count, one a line")
    compare: Path | None = key(None, ("score",), "A second set of detections, for a paired comparison")

    ckpt_dir: Path | None = key(None, (*TRAINING, *DETECTING), "Where model.pt is written and read",
                                shown="<bundle_root>/models")
    output_dir: Path | None = key(None, ALL, "Where results, logs and the report go", shown="<bundle_root>/eval")
    output_filename: str = key("detections.json", MEASURING, "The name of the JSON file of detections")
    export: tuple[Literal["slicer", "sr", "masks", "seg"], ...] = key(
        (), MEASURING, "Also write any of slicer (markups), sr (DICOM reports), masks (NIfTI) and seg (DICOM SEG)")
    pseudonyms: Path | None = key(None, ("check", *TRAIN, *SECOND_STAGE, *MEASURING, "score", "review"),
                                  "Replace ids and paths by pseudonyms, and keep the key in this file")
    weights: FileList | None = key(None, ("check", *DETECTOR), "A weights file, shipped or zoo. For an ensemble: "
                                   "a.pt,b.pt or a cross-validation's ckpt_dir", shown="none for train, else model.pt")
    flips: bool = key(False, DETECTING, "Also search mirrored copies of each scan, and fuse the results")
    second_stage: Switch = key(ON, DETECTOR, "False for none, or that of other weights: a file or shipped. Training "
                               "starts from it", shown="the weights' own; train adds the shipped mass network")
    measurement: Switch = key(ON, (*MEASURING, *MEASUREMENT, "review"), "The weights that outline and measure "
                              "findings: a file, or False for none. Training starts from them",
                              shown="shipped")
    anchor_offset: bool | None = key(None, DETECTOR, "True for weights trained with MONAI 1.6's shifted anchors",
                                     shown="as the weights say")
    threshold: float | None = key(None, (*DETECTING, "score"), "The operating threshold", shown="the weights'")

    review_dir: Path | None = key(None, ("review",), "The output_dir of detect or follow_up. It needs no key: "
                                  "lungdet review FOLDER")
    port: int = key(0, ("review",), "The page's port on the loopback address", (0, 65535), shown="a free one")
    open: bool = key(True, ("review",), "Open the page in a browser")

    device: str = key("auto", NETWORKS, "cpu, cuda or cuda:N; auto takes a GPU if there is one")
    amp: bool = key(True, (*DETECTOR, *MEASUREMENT), "False means fp32")
    precision: Literal["auto", "fp16", "bf16", "fp32"] = key(
        "auto", (*DETECTOR, *MEASUREMENT), "Of the detector, and of training; auto is the fastest")
    crop_to_lungs: bool = key(True, MODEL, "Search only the box around the lungs")
    window_mode: Literal["tiled", "blended"] | None = key(None, MODEL, "blended averages overlapping windows, as the "
                                                          "zoo does", shown="tiled; blended if crop_to_lungs is False")
    infer_patch_size: Size | None = key(None, SEARCHING, "The largest window, in voxels", POSITIVE,
                                        shown="by architecture")
    val_patch_size: Size | None = key(None, ("train", "evaluate"), "The largest window, in voxels", POSITIVE,
                                      shown="by architecture")
    seed: int = key(0, ALL, "Fixes splits, training and intervals", (0, 2**31))
    resume: bool = key(False, NETWORKS, "Continue an interrupted run")
    strict: bool = key(False, (*MODEL, "measure"), "Fail at the end if any scan is not ok")
    whether_raw_luna16: bool = key(False, DETECTING, "Has no effect: every scan is resampled where it needs to be")
    rank_timeout_minutes: float = key(30.0, (*MODEL, "measure"), "Under torchrun, how long a rank waits for the others",
                                      POSITIVE)

    architecture: str | None = key(None, ("check", *DETECTOR), "The built-in network",
                                   shown="the weights', else compact")
    spacing: Spacing | None = key(None, PLANNING, "The voxel size in mm that scans are resampled to: one number, or "
                                  "x,y,z. auto plans it from the training data", shown=_FROM_DATA)
    window_hu: Window | None = key(None, PLANNING, "The range of HU that the network sees, such as -1024,400",
                                   shown=_FROM_DATA)
    anchors: Anchors | None = key(None, PLANNING, "The anchors' sizes in mm, such as 4,6,9,13,19,28; each may be "
                                  "[x,y,z]. The levels share them equally", shown=_FROM_DATA)
    domain: Literal["auto", Domain] | None = key(None, PLANNING, "lung_nodules; chest for other lesions in human "
                                                 "chests; other for any other scans", shown=_FROM_DATA)
    classes: tuple[str, ...] | None = key(None, LABELS, "A name for each label", shown="the weights', else nodule")
    epochs: int | None = key(None, TRAIN, "How long to train", POSITIVE, shown="100; resnet50: 300")
    max_minutes: float | None = key(None, TRAIN, "A time budget; the learning rate decays to fit it", POSITIVE)
    steps_per_epoch: int | None = key(None, TRAIN, "Steps in an epoch", POSITIVE,
                                      shown="one a scan or four crops; compact: at least 25")
    steps: int | None = key(None, (*SECOND_STAGE, *MEASUREMENT), "How long to train each classifier, or the "
                            "measurement network", NOT_NEGATIVE, shown="1500; measurement: 500, or 7000 from scratch")
    mass_steps: int | None = key(None, SECOND_STAGE, "How long to train the mass network", NOT_NEGATIVE,
                                 shown="0 if it starts from a trained one, else 4000")
    background: Path | None = key(None, SECOND_STAGE, "Scans without a mass, whose lungs were not read for nodules")
    masks: Path | None = key(None, MEASUREMENT, "Masks of the nodules, for a data list that holds only boxes")
    types: Path | None = key(None, MEASUREMENT, "A table of the outlined nodules' types or texture ratings")
    val_interval: int = key(10, TRAIN, "Epochs between validations; the last epoch is always validated", POSITIVE)
    val_share: float = key(0.15, TRAINING, "The share of training patients that are kept for validation", SHARE)
    test_share: float = key(0.2, (*PLANNING, *SECOND_STAGE), "Without a data list, the share of patients in the test "
                            "set", SHARE)
    folds: int | None = key(None, TRAIN, "Cross-validate in this many folds", (2, math.inf))
    batch_size: int = key(4, TRAIN, "Patches in a step, on each rank", POSITIVE)
    patch_size: Size | None = key(None, PLANNING, "A patch's size in voxels", (16, math.inf),
                                  shown="64,64,64; resnet50: 192,192,80; or as planned")
    learning_rate: float | None = key(None, TRAINING, "The peak learning rate", POSITIVE,
                                      shown="for train 0.003; resnet50: 0.01; times 0.1 when fine-tuning")
    backbone_learning_rate: float | None = key(None, TRAIN, "For the backbone only", POSITIVE, shown="learning_rate")
    freeze_backbone: bool = key(False, TRAIN, "Train only the pyramid and the heads")
    max_gradient_norm: float = key(10.0, TRAIN, "Gradients are clipped to this norm", POSITIVE)
    matcher: Literal["atss", "hungarian"] = key("atss", TRAIN, "How anchors are assigned to nodules")
    box_loss: Literal["l1", "giou"] = key("l1", TRAIN, "The loss on boxes")
    insertion: bool | None = key(None, TRAIN, "Paste nodules into the patches", shown="True; resnet50: False")
    library: Path | None = key(None, TRAINING, "A folder of real, outlined nodules")
    mining_interval: int | None = key(None, TRAIN, "Epochs between searches for hard negatives; 0 for none",
                                      NOT_NEGATIVE, shown="10; resnet50: 0")
    average_decay: float | None = key(None, TRAIN, "The decay of the weight average; 0 for none", (0, 0.99999),
                                      shown="0.998; resnet50: 0")
    cache_dir: Path | None = key(None, (*TRAIN, *SECOND_STAGE, "clear_cache"), "Where resampled scans are kept",
                                 shown="~/.cache/lungdet")
    cache_gb: float = key(50.0, (*TRAIN, *SECOND_STAGE), "The most that a run leaves in cache_dir", NOT_NEGATIVE)
    checkpoint_minutes: float = key(5.0, TRAIN, "The longest time between checkpoints", NOT_NEGATIVE)
    skip_patience: int = key(20, TRAIN, "Intervene when this many of the last twice as many steps failed", POSITIVE)
    max_rollbacks: int = key(2, TRAIN, "Rollbacks to the last good epoch before the run stops", NOT_NEGATIVE)
    rollback_factor: float = key(0.1, TRAIN, "What each rollback multiplies the learning rate by", (1e-30, 1))
    min_loss_scale: float = key(1.0, TRAIN, "The floor of the fp16 loss scale", POSITIVE)
    # fmt: on

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From values as a command line, JSON or YAML gives them."""
        for name in values.keys() - KEYS.keys():
            raise not_a_key(name)
        settings = cls(**{name: check_value(name, value) for name, value in values.items()})
        if not settings.amp and settings.precision not in ("auto", "fp32"):
            raise LungdetError(f"amp is False, which means fp32, but precision is {settings.precision}. Give only one.")
        paths = ("input", "dataset_dir", "data_list_file_path", "annotations", "excluded", "library", "background")
        for name in (*paths, "masks", "types", "visits"):
            if (path := getattr(settings, name)) is not None:
                _require_path(name, path)
        for path in settings.extra_data_lists:
            _require_path("extra_data_lists", Path(path).expanduser())
        return settings

    @property
    def models(self) -> Path:
        """The folder of the weights."""
        return self.ckpt_dir or self.bundle_root / "models"

    @property
    def outputs(self) -> Path:
        """The folder of the results."""
        return self.output_dir or self.bundle_root / "eval"

    @property
    def network_precision(self) -> str:
        """`precision`, with `amp` applied."""
        return self.precision if self.amp else "fp32"

    @property
    def windowing(self) -> str:
        """`window_mode`, with its default applied."""
        return self.window_mode or ("tiled" if self.crop_to_lungs else "blended")

    @property
    def paths(self) -> dict[str, Path]:
        """Every path that was given, by its key."""
        paths = {name: value for name, value in vars(self).items() if isinstance(value, Path)}
        if self.weights:
            paths["weights"] = Path(self.weights)
        return paths

    @property
    def training_keys(self) -> dict[str, str]:
        """The keys that shape a training run, for its checkpoint."""
        names = [name for name, entry in KEYS.items() if "train" in entry.metadata["tasks"] and name not in _NEUTRAL]
        return {name: "not set" if (value := getattr(self, name)) is None else str(value) for name in names}


KEYS = {entry.name: entry for entry in fields(Settings)}
# These say where and how a run takes place, and not what it learns. Changed data is noticed by its content.
_NEUTRAL = {"bundle_root", "dataset_dir", "data_list_file_path", "annotations", "excluded", "ckpt_dir", "output_dir"}
_NEUTRAL |= {"extra_data_lists", "cache_dir", "resume", "strict", "rank_timeout_minutes", "checkpoint_minutes"}
_NEUTRAL |= {"cache_gb", "pseudonyms", "visits", "identify"}
# The configs' other ids. docs/customising.md describes them.
PART_IDS = (
    *("settings", "stored_weights", "recipe", "feature_extractor", "network_def", "network", "plan", "study", "split"),
    *("cache", "loss", "optimizer", "lr_scheduler", "preprocessing", "inferer", "postprocessing", "train", "validate"),
    *("dataset", "dataloader", "handlers", "evaluator", "detector", "detector_ops", "classifier_def", "trainer"),
    "measurer",
    *(f"train#{name}" for name in ("random_transforms", "dataset", "dataloader", "inferer", "handlers", "trainer")),
    *(f"validate#{name}" for name in ("preprocessing", "dataset", "dataloader", "inferer", "postprocessing")),
    *("validate#handlers", "validate#evaluator"),
)
TRACKING_IDS = ("run_name", "experiment_name", "tracking_uri", "save_execute_config", "is_not_rank0")  # MONAI's


def not_a_key(name: str) -> LungdetError:
    """The error for an unknown name, with the nearest known one."""
    return LungdetError(
        f"'{name}' is not a key.{suggest(name, [*KEYS, *PART_IDS])} `lungdet --help` lists the keys. "
        f"An id of your own takes effect only if another refers to it, as @{name}."
    )


def is_text(name: str) -> bool:
    """Whether a key's value is to be taken letter for letter."""
    return name in KEYS and _required(KEYS[name].type) in (str, Path, Switch, FileList, tuple[str, ...])


def split_presets(text: str) -> list[str]:
    """Commas separate the overlays of `preset`, unless one file has the whole name."""
    if os.path.lexists(text):
        return [text]
    return [name for name in text.split(",") if name]


def restore_hashes(text: str) -> str:
    """MONAI turns every # in a config into ::, also in a path."""
    return text if os.path.lexists(text) else text.replace("::", "#")


def _require_path(name: str, path: Path) -> None:
    try:
        path.lstat()
    except PermissionError as error:
        raise LungdetError(f"{name} is {path}, which cannot be read. Check the permissions.") from error
    except NotADirectoryError:
        pass  # it may lie in a zip archive, and its reader reports it if not
    except (OSError, ValueError):
        raise LungdetError(f"{name} is {path}, which does not exist. Correct the path.") from None


def _required(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def check_value(name: str, value: Any) -> Any:
    """One key's value in the key's type. Raises if it does not fit."""
    entry = KEYS[name]
    if value is None and NoneType in get_args(entry.type):
        return None
    try:
        return convert(value, _required(entry.type), entry.metadata["within"])
    except ValueError as error:
        raise LungdetError(f"{name} is {value!r}, but must be {error}") from None
