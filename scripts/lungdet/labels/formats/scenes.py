"""Labels from a 3D Slicer scene bundle (.mrb): the markups and segmentations that are packed in it."""

import re
import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path, PurePosixPath

from lungdet.errors import LungdetError
from lungdet.labels.common import Content, LabelOptions, Labels
from lungdet.labels.formats.markups import open_markups
from lungdet.labels.formats.masks import open_mask
from lungdet.labels.formats.point_lists import open_point_list
from lungdet.labels.text import LARGEST_FILE_MB, opening

PARTS = {r"\.mrk\.json": open_markups, r"\.[af]csv": open_point_list, r"(\.seg|-label(_\d+)?)\.nrrd": open_mask}
TRANSFORMS = (".h5", ".tfm", ".mat")


def open_scene(path: Path, options: LabelOptions) -> list[Labels]:
    return [Labels(path, lambda _: _content(path, options))]


def _content(path: Path, options: LabelOptions) -> Content:
    try:
        with opening(path) as stream, zipfile.ZipFile(stream) as archive, tempfile.TemporaryDirectory() as folder:
            if any(name.lower().endswith(TRANSFORMS) for name in archive.namelist()):
                raise LungdetError(f"{path} holds a transform. Harden it in 3D Slicer, delete it, and save again.")
            parts = [
                (member, open_part)
                for member in archive.infolist()
                for pattern, open_part in PARTS.items()
                if re.search(f"{pattern}$", member.filename, re.IGNORECASE)
            ]
            if not parts or sum(member.file_size for member, _ in parts) > LARGEST_FILE_MB * 1e6:
                raise LungdetError(
                    f"{path} is a scene with no markups and no segmentation, or over {LARGEST_FILE_MB} MB of them. "
                    "Save the labels from 3D Slicer as .mrk.json or .seg.nrrd."
                )
            contents = []
            for number, (member, open_part) in enumerate(parts):
                file = Path(folder, f"{number}-{PurePosixPath(member.filename).name[-100:]}")
                with archive.open(member) as packed, file.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                try:
                    contents += [labels.read(None) for labels in open_part(file, options)]
                except LungdetError as error:
                    raise LungdetError(str(error).replace(str(file), f"{member.filename} in {path}")) from error
    except RuntimeError as error:
        raise LungdetError(f"{path} is packed in a way that cannot be read. Save it again from 3D Slicer.") from error
    segmentation = next((content for content in contents if content.naming == "segments"), Content())
    return replace(segmentation, annotations=[a for content in contents for a in content.annotations])
