"""What the text header of a MetaImage or NRRD file says about its data, and what it leaves out.

ITK reads these formats, but fills in absent geometry and accepts data of the wrong length without a word.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lungdet.records import Event
from lungdet.scans.image import conflicting_geometry, no_orientation, no_spacing
from lungdet.scans.storage import open_file

_MAX_HEADER_BYTES = 2**22
_MAX_DATA_FILES, _MAX_AXES = 10_000, 10
_NO_ORIGIN = "its first voxel was put at the origin"
_UNIT_MM = {"m": 1000.0, "cm": 10.0, "um": 0.001, "µm": 0.001, "micron": 0.001, "microns": 0.001}
_PATIENT_SPACE = re.compile(r"(left|right)\W?(anterior|posterior)\W?superior|lps|ras|las", re.IGNORECASE)
_METAIMAGE_FIELDS = (
    *("ElementDataFile", "NDims", "DimSize", "HeaderSize", "BinaryData", "CompressedData", "DistanceUnits"),
    *("BinaryDataByteOrderMSB", "ElementByteOrderMSB", "ElementSpacing", "ElementSize", "AnatomicalOrientation"),
    *("TransformMatrix", "Rotation", "Orientation", "Offset", "Origin", "Position"),
)
# MetaImage names the side from which an axis starts, so the identity matrix is RAI.
_STARTS_FROM = ("RL", "AP", "IS")


@dataclass(frozen=True)
class TextHeader:
    """The fields of a MetaImage or NRRD header, with one name for what both formats have."""

    path: Path
    is_nrrd: bool
    fields: dict[str, str]
    notes: dict[str, str]  # what the writer has added. These never say how to read the file
    length: int  # in bytes; attached data follows
    data_names: list[str]  # of the detached data files; empty if the data is attached

    def get(self, *names: str) -> str:
        """The first of these fields that is present. Names are given in lower case, without spaces."""
        plain = {name.lower().replace(" ", ""): value for name, value in self.fields.items()}
        return next((plain[name] for name in names if name in plain), "")

    @property
    def data_files(self) -> list[Path]:
        """The detached data files, if there are any."""
        return [self.path.parent / name for name in self.data_names]

    @property
    def voxel_files(self) -> list[Path]:
        """The detached data files, or else the header's own file."""
        return self.data_files or [self.path]

    @property
    def encoding(self) -> str:
        """`raw`, `gzip` (or zlib), or the name of a rarer one."""
        if self.is_nrrd:
            name = self.get("encoding").lower()
            return "gzip" if name == "gz" else name
        if self.get("binarydata").lower().startswith(("f", "0")):
            return "text"
        return "gzip" if self.get("compresseddata").lower().startswith(("t", "1")) else "raw"

    @property
    def is_big_endian(self) -> bool:
        """Whether the most significant byte of a voxel comes first."""
        order = self.get("endian", "binarydatabyteordermsb", "elementbyteordermsb")
        return order.lower().startswith(("big", "t", "1"))

    @property
    def skipped_bytes(self) -> int:
        """Before the voxels. -1 means that the voxels are the last bytes of the file."""
        return int(self.get("byteskip", "headersize") or 0)

    @property
    def unpacked_skip(self) -> int:
        """The bytes to skip after decompression, which is how NRRD counts them."""
        return max(self.skipped_bytes, 0) if self.is_nrrd else 0

    @property
    def units_mm(self) -> np.ndarray:
        """The length of the world's unit along each of its axes. ITK takes every unit for a millimetre."""
        names = [name for name in re.findall(r'"([^"]*)"', self.get("spaceunits", "units")) if name]
        units = names[:3] if len(names) >= 3 else [self.get("distanceunits")] * 3
        return np.array([_UNIT_MM.get(unit.lower(), 1.0) for unit in units])


def read_text_header(path: Path) -> TextHeader:
    """Raises ValueError for a file that does not start with such a header."""
    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    field_pattern = r"([^#:][^:]*)(:=?)(.*)" if is_nrrd else r"([^=:]+)([=:])(.*)"
    fields, notes, listed = {}, {}, []
    length, data = 0, ""
    with open_file(path) as stream:
        while raw := stream.readline(_MAX_HEADER_BYTES):
            length += len(raw)
            line = raw.decode(errors="surrogateescape").strip()
            if length >= _MAX_HEADER_BYTES or (is_nrrd and not line):
                break
            if line and data.startswith("LIST"):
                listed.append(line)
            elif found := re.match(field_pattern, line):
                name, value = found[1].strip(), found[3].strip()
                if found[2] == ":=" if is_nrrd else name not in _METAIMAGE_FIELDS:
                    notes[name] = value
                    continue
                fields[name] = value
                if name.lower().replace(" ", "") in ("datafile", "elementdatafile"):
                    data = value
                    if not is_nrrd and not data.startswith("LIST"):
                        break
    if length >= _MAX_HEADER_BYTES or not fields:
        raise ValueError("it does not start with a header" if length else "it is empty")
    header = TextHeader(path, is_nrrd, fields, notes, length, listed)
    if not is_nrrd and not 0 < int(header.get("ndims") or 0) <= _MAX_AXES:  # ITK would kill the process
        raise ValueError("its NDims is absent or impossible")
    if is_nrrd and header.skipped_bytes < -1:
        raise ValueError("its byte skip is under -1")
    if data and data.upper() != "LOCAL" and not data.startswith("LIST"):
        header.data_names.extend(_data_names(data, header.get("dimsize", "sizes")))
    return header


def _data_names(value: str, sizes: str) -> list[str]:
    """One name, or a pattern such as `slice%03d.raw 1 133 1` with its first number, last number and step."""
    numbered = re.fullmatch(r"(.*%\d{0,2}(?:\.\d)?[diu]\S*)((?:\s+-?\d+)*)", value)
    if not numbered:
        return [value]
    given = [int(number) for number in numbered[2].split()]
    first = given[0] if given else 1
    last = given[1] if len(given) > 1 else first + int(sizes.split()[-1]) - 1  # by default, one for each slice
    step = given[2] if len(given) > 2 else 1
    numbers = range(first, last + int(np.sign(step)), step)
    if not 0 < len(numbers) <= _MAX_DATA_FILES:
        raise ValueError(f"its header names {len(numbers):,} data files")
    return [numbered[1] % number for number in numbers]


def geometry_events(header: TextHeader, directions: np.ndarray) -> list[Event]:
    """What is absent or contradictory in the geometry. `directions` is the 3 x 3 matrix that ITK made of it."""
    if header.is_nrrd:
        return _nrrd_events(header)
    return _metaimage_events(header, directions)


def _count_numbers(text: str) -> int:
    return len(re.findall(r"(?<!\S)[-+]?\.?\d\S*", text))


def _nrrd_events(header: TextHeader) -> list[Event]:
    vectors = [vector for vector in re.findall(r"\(([^)]*)\)", header.get("spacedirections")) if "nan" not in vector]
    if len(vectors) < 3:
        has_spacing = _count_numbers(header.get("spacings")) >= 3
        return [no_orientation(header.path) if has_spacing else no_spacing(header.path)]
    if not _PATIENT_SPACE.match(header.get("space")) and len(vectors) == 3:  # ITK names no space in 4D files
        return [no_orientation(header.path)]
    return [] if header.get("spaceorigin") else [no_orientation(header.path, _NO_ORIGIN)]


def _metaimage_events(header: TextHeader, directions: np.ndarray) -> list[Event]:
    path = header.path
    if _count_numbers(header.get("elementspacing", "elementsize")) < 3:
        return [no_spacing(path)]
    if not np.allclose(np.linalg.norm(directions, axis=0), 1, atol=0.01):
        conflict = "the rows of its TransformMatrix are not unit vectors"
        return [conflicting_geometry(path, conflict, "They were multiplied by the ElementSpacing.")]
    stated = header.get("anatomicalorientation").upper()[:3]
    nearest = np.abs(directions).argmax(0)
    implied = "".join(_STARTS_FROM[row][int(directions[row, axis] < 0)] for axis, row in enumerate(nearest))
    is_clear = np.abs(directions).max(0).min() > 0.8  # near 45 degrees either letter is right
    if re.fullmatch("[RLAPIS]{3}", stated):
        if stated != implied and is_clear:
            conflict = f"its AnatomicalOrientation is {stated}, but its TransformMatrix means {implied}"
            return [conflicting_geometry(path, conflict, "The matrix was used, as ITK does.")]
    elif not header.get("transformmatrix", "rotation", "orientation"):
        return [no_orientation(path)]
    return [] if header.get("offset", "origin", "position") else [no_orientation(path, _NO_ORIGIN)]
