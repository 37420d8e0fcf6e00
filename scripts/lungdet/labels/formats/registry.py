"""The table of label formats. A new format is one module, and one entry in `FORMATS`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lungdet.errors import LungdetError
from lungdet.labels import text
from lungdet.labels.common import LabelOptions, Labels
from lungdet.labels.formats.annotations import open_table
from lungdet.labels.formats.dicom_files import reading, references
from lungdet.labels.formats.dicom_seg import open_seg
from lungdet.labels.formats.dicom_sr import open_report
from lungdet.labels.formats.lidc import open_lidc
from lungdet.labels.formats.markups import open_markups, open_point_list, open_scene
from lungdet.labels.formats.masks import open_mask
from lungdet.labels.formats.rtstruct import open_rtstruct
from lungdet.labels.formats.slice_boxes import is_sybil, open_sybil, open_voc
from lungdet.scans.formats import format_suffix

_STORAGE = "1.2.840.10008.5.1.4.1.1."
_MODALITY_OF_CLASS = {"66.4": "SEG", "66.7": "SEG", "481.3": "RTSTRUCT", "88.67": "dose", "88.76": "dose"}
_MAY_ANNOTATE = ("PR", "ANN")  # modalities that hold drawings, in a form that is not read


class File:
    """What the formats are recognised by. Each fact is looked up once, and only if it is needed."""

    def __init__(self, path: Path) -> None:
        self.path, self.suffix, self.kind = path, path.suffix.lower(), text.kind_of(path)

    @cached_property
    def modality(self) -> str:
        """Of a DICOM file, by its SOP class where that says more. Empty for any other file."""
        if self.kind != text.DICOM:
            return ""
        with reading(self.path, text.DICOM, tags=["SOPClassUID", "Modality"]) as dataset:
            storage = str(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or "")
            if not storage and "Modality" not in dataset:
                raise ValueError("the header ends early")
            return _MODALITY_OF_CLASS.get(storage.removeprefix(_STORAGE)) or str(dataset.get("Modality") or "unknown")

    @cached_property
    def json(self) -> Any:
        """The content of a JSON file. None for any other file."""
        return text.read_json(self.path) if self.kind == text.JSON or self.suffix == ".json" else None

    @cached_property
    def xml_root(self) -> str:
        """The name of an XML file's root element. Empty for any other file."""
        if self.kind != text.XML:
            return ""
        start = re.sub(r"(?s)<!--.*?-->", "", text.decode(text.first_bytes(self.path)))
        found = re.search(r"<(?:\w+:)?(\w+)", start)
        return found[1] if found else ""

    def has(self, *keys: str) -> bool:
        """Whether it is a JSON object with one of these keys."""
        return isinstance(self.json, dict) and any(key in self.json for key in keys)

    @property
    def is_other_dicom(self) -> bool:
        """An image, a dose report, a treatment plan and the like."""
        return self.modality not in ("", "SEG", "RTSTRUCT", "SR", *_MAY_ANNOTATE)


@dataclass(frozen=True)
class Format:
    """A format's name for messages, the test for its files, and the function that opens one."""

    name: str
    recognises: Callable[[File], Any]
    open: Callable[[Path, LabelOptions], list[Labels]]


# The first that recognises a file reads it.
FORMATS = (
    Format("a mask or Slicer segmentation", lambda f: format_suffix(f.path.name), open_mask),
    Format("Slicer markups", lambda f: f.has("markups"), open_markups),
    Format("a Slicer point list", lambda f: f.suffix in (".fcsv", ".acsv"), open_point_list),
    Format("a Slicer scene bundle", lambda f: f.suffix == ".mrb", open_scene),
    Format("LIDC-IDRI's XML", lambda f: f.xml_root == "LidcReadMessage", open_lidc),
    Format("Lung-PET-CT-Dx's XML (Pascal VOC)", lambda f: f.xml_root == "annotation", open_voc),
    Format("Sybil's JSON for NLST", lambda f: is_sybil(f.json), open_sybil),
    Format("DICOM SEG", lambda f: f.modality == "SEG", open_seg),
    Format("RTSTRUCT", lambda f: f.modality == "RTSTRUCT", open_rtstruct),
    Format("DICOM SR with coordinates", lambda f: f.modality == "SR", open_report),
    Format("a table (CSV or .xlsx)", lambda f: f.kind in (text.TEXT, text.WORKBOOK), open_table),
)
ACCEPTED = f"Labels are read from: {', '.join(form.name for form in FORMATS)}."


def open_labels(file: File, options: LabelOptions) -> list[Labels]:
    """Raises LungdetError for a file of another format, and for one that is broken as a whole."""
    for form in FORMATS:
        if form.recognises(file):
            return [replace(labels, form=form.name) for labels in form.open(file.path, options)]
    if file.has("training", "validation", "numTraining"):
        raise LungdetError(f"{file.path} is a data list. Give it as --data_list_file_path.")
    error = f"{file.path} is {_describe(file)}. {ACCEPTED}"
    if file.modality in _MAY_ANNOTATE:
        with reading(file.path, text.DICOM) as dataset:
            draws = file.modality != "PR" or "GraphicAnnotationSequence" in dataset
            labels = Labels.unreadable(file.path, error, **references(dataset, file.path))
            return [labels if draws else replace(labels, rank="companion")]
    raise LungdetError(error)


def _describe(file: File) -> str:
    if file.modality:
        return f"a DICOM file of the modality {file.modality}, from which no labels can be read"
    if file.xml_root == "MRML":
        return "XML with a Slicer scene without its data"
    if file.xml_root:
        return f"XML with the root <{file.xml_root}>"
    if file.has("images", "categories"):
        return "JSON with COCO's boxes on single pictures"
    return "JSON, but neither Slicer markups nor a data list" if file.kind == text.JSON else file.kind
