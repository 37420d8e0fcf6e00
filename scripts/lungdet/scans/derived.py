"""Recognising CT images that are projections or maps, and so not slices in Hounsfield units."""

import re
from typing import TYPE_CHECKING

from lungdet.scans.dicom_files import text

if TYPE_CHECKING:
    from pydicom import Dataset

# What an image is, and the words for it in an Image Type: the standard's and the vendors'.
_IMAGE_TYPES = {
    "a maximum intensity projection (MIP)": r"(THICK|THIN|SLAB|HD)?MIPS?(THIN)?|MAXIP|MAX IP|MAXIMUM",
    "a minimum intensity projection (MinIP)": r"MINIP|MIN IP|MINIMUM",
    "a rendering or projection": r"VRT|VR|SSD|VOLREN|(VOLUME|SURFACE) RENDER(ING|ED)?|RAYSUM|DRR",
    "a curved reformation": r"CPR|CURVED",
    "a subtraction image": r"SUBTRACTION|SUBTRACTED",
    "a material or parameter map": (
        r"IODINE|MAT (SPECIFIC|FRACTIONAL|VALUE BASED)|EFF ATOMIC NUM|Z ?EFF|ELECTRON DENSITY|PBV|CBV|CBF|MTT|TTP"
    ),
}
# A description is free text, so it counts only for derived images and only with words that have one meaning.
_DESCRIPTION_WORDS = r"MIPS?|MAXIP|MINIP|MAXIMUM INTENSITY|MINIMUM INTENSITY|VRT|IODINE MAP"
_HU_UNITS = ("", "HU", "HUMOD", "US", "UNSPECIFIED")  # many writers, ITK among them, put "US" on ordinary CT


def why_not_hounsfield(dataset: "Dataset", image_type: str, rescale_type: str) -> str:
    """What the image is instead, as in "it is ...". Empty for an ordinary slice."""
    words = _words(image_type)
    if "DERIVED" in words or "SECONDARY" in words:
        described = _words(f"{text(dataset, 'SeriesDescription')} {text(dataset, 'DerivationDescription')}")
        words += " " + " ".join(re.findall(rf"\b(?:{_DESCRIPTION_WORDS})\b", described))
    for kind, pattern in _IMAGE_TYPES.items():
        if re.search(rf"\b({pattern})\b", words):
            return kind
    unit = _words(rescale_type).replace(" ", "")
    if unit in _HU_UNITS or unit.startswith("HOUNS"):
        return ""
    return f"in the unit '{rescale_type[:16]}' (its RescaleType), not in HU"


def _words(value: str) -> str:
    return re.sub(r"[^A-Z]+", " ", value.upper())
