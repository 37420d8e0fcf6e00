"""Files that are neither a volume nor DICOM: which are clearly not scans, and what to say about the others."""

import re
import zipfile
from pathlib import Path
from typing import Literal

from lungdet.errors import LungdetError
from lungdet.scans.dicom import read_header
from lungdet.scans.formats import MASK_WORD, format_suffix
from lungdet.scans.storage import archive_of, file_size, members, open_file, read_start

DICOM_SUFFIXES = (".dcm", ".dicom", ".dic", ".ima")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp")
_RAW = (".raw", ".zraw", ".img", ".bin", ".dat", ".vol")
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar", ".iso")
_OTHER_FORMATS = (".npy", ".npz", ".h5", ".hdf5", ".mat", ".mgz", ".mgh", ".mnc", ".vtk", ".vti", ".gipl", ".b2nd")
_UNFINISHED = (".part", ".partial", ".crdownload", ".download", ".filepart")
_NOT_SCANS = frozenset(
    # Text, tables and labels; documents and media; code and models; the programs on a patient's disc.
    ".txt .md .rst .log .csv .tsv .json .jsonl .xml .yaml .yml .toml .ini .inf .cfg .conf .fcsv .acsv .mrml .ctbl "  # noqa: SIM905
    ".xls .xlsx .xlsm .ods .parquet .tcia .md5 .sha1 .sha256 .lock .bval .bvec .tfm .stl .obj .ply .vtp "
    ".pdf .doc .docx .odt .rtf .ppt .pptx .html .htm .css .svg .ico .icns .avi .mp4 .mov .wav "
    ".py .pyc .ipynb .r .m .js .sh .bat .cmd .pt .pth .ts .ckpt .onnx .safetensors .pkl .pickle .db .sqlite "
    ".exe .dll .so .dylib .jar .msi .cab .chm .lnk .url .ttf .sock".split()
)
_NOT_SCAN_NAMES = re.compile(
    r"readme|licen[sc]e|notice|lockfile|version|dicomdir|_?success|(\w*[_.])?(done|completed?|finished)|makefile|events\.out\.tfevents\..*"
    r"|[0-9a-f]{32}\.np[yz]",  # an entry of lungdet's cache
    re.IGNORECASE,
)
_SMALLEST_SCAN_BYTES = 2**16
_SMALLEST_VOLUME_BYTES = 2**23  # 16 slices of 512 x 512

FileKind = Literal[
    "no_scan",  # its name or its content shows that it is something else
    "scan",  # its name or its size suggests a scan, which cannot be read as it is
    "blank",  # empty or zeroed
    "locked",  # by permissions or a password
    "unknown",  # small and binary
]


def _has_no_scan_name(path: Path) -> bool:
    name = re.sub(r"(\.(gz|bz2|xz|bak|old|orig)|~)$", "", path.name.lower())
    return Path(name).suffix in (*_NOT_SCANS, *PICTURE_SUFFIXES) or bool(_NOT_SCAN_NAMES.fullmatch(name))


def classify(path: Path) -> FileKind:
    """Judge a file by its name, its size and its first bytes."""
    is_tiff = path.suffix.lower() in (".tif", ".tiff") and not MASK_WORD.search(path.name.lower())
    if _has_no_scan_name(path) and not is_tiff:
        return "no_scan"
    try:
        start, size = read_start(path, 512), file_size(path)
    except LungdetError as error:
        is_locked = isinstance(error.__cause__, PermissionError) or archive_of(path) not in (None, path)
        return "locked" if is_locked else "scan"  # a dead link or a pipe
    name = path.name.lower()
    if is_tiff:  # which can hold a whole stack
        return "scan" if size >= _SMALLEST_VOLUME_BYTES else "no_scan"
    if name.endswith(".mrb"):
        return "scan" if _bundle_holds_volume(path) else "no_scan"
    if name.endswith((".raw", ".zraw", ".img", *_ARCHIVES, *_OTHER_FORMATS, *_UNFINISHED)):
        return "scan"
    if re.search(r"\.(nii|mh[ad]|nrrd|nhdr)(\W|$)", name) or _volume_format(start):
        return "scan"
    if not start.strip(b"\0"):
        return "blank"
    if _is_text(start) and not (name.endswith(_RAW) and size >= _SMALLEST_VOLUME_BYTES):
        return "no_scan"
    return "scan" if size >= _SMALLEST_SCAN_BYTES else "unknown"


def _is_text(start: bytes) -> bool:
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):  # UTF-16
        return True
    # Raw CT often starts with padding, such as -2000 or -3024, which has no control characters either.
    is_padding = len(start) > 64 and start[8:] == start[:-8]
    return not is_padding and not re.search(rb"[\0-\x08\x0e-\x1a]", start)


def explain(path: Path) -> LungdetError:
    """Why a file that is no volume and no DICOM slice cannot be read. Raises the cause if it cannot be opened."""
    start, suffix = read_start(path, 512), path.suffix.lower()
    header = read_header(path)
    if not start:
        return LungdetError(f"{path} is empty. Copy the scan again.")
    if header.kind != "stray":
        what = {"scout": "a scout", "report": "a DICOM file without slices"}.get(header.kind, "a damaged DICOM file")
        return LungdetError(header.problem or f"{path} is {what}. Give the folder of the CT series.")
    if archive_of(path) == path:
        count = len(members(path))
        return LungdetError(f"{path} is a zip archive with no scan among its {count} file(s). Export the scan again.")
    if found := _volume_format(start):
        cause = f"looks like a volume, but its name does not end in {found}. Rename it"
    elif suffix in _UNFINISHED:
        cause = "is an unfinished download. Download it again"
    elif suffix in _RAW or path.name.lower().endswith((".img.gz", ".raw.gz")):
        cause = "holds raw voxels without their header. Put its .mhd, .nhdr or .hdr file beside it"
    elif suffix == ".mrb":
        cause = "is a 3D Slicer scene. Save its volume as a file of its own"
    elif suffix in _ARCHIVES:
        cause = "is an archive or a compressed file. Only zip archives are read, and not inside another: unpack it"
    elif suffix in PICTURE_SUFFIXES:
        cause = "is a picture, which has no Hounsfield units and no spacing. Give the scan as DICOM or NIfTI"
    elif suffix in _OTHER_FORMATS:
        cause = f"is in a format that is not read ({suffix}). Convert it to NIfTI, with its spacing"
    else:
        cause = (
            "is not NIfTI, MetaImage, NRRD or a readable DICOM slice. If it is a scan, copy it again or convert it; "
            "if not, move it away"
        )
    return LungdetError(f"{path} {cause}.")


def _bundle_holds_volume(path: Path) -> bool:
    """Whether a 3D Slicer scene holds more than labels."""
    try:
        with open_file(path) as stream, zipfile.ZipFile(stream) as bundle:
            names = [name.rpartition("/")[2].lower() for name in bundle.namelist()]
    except (OSError, zipfile.BadZipFile):
        return True
    return any(format_suffix(name) and not MASK_WORD.search(name) for name in names)


def _volume_format(start: bytes) -> str:
    """The suffix of the format that a file's first bytes show."""
    if start[344:348] == b"n+1\0" or start[4:8] == b"n+2\0":
        return ".nii"
    if start.startswith(b"NRRD0"):
        return ".nrrd"
    return ".mha" if start.startswith(b"ObjectType = Image") else ""
