"""Label files on disk, written without the code under test. They are on the grid of tests/writing.py."""

import gzip
import json

import numpy as np

from lungdet.labels.common import LabelOptions, findings_of
from lungdet.labels.formats.markups import open_markups
from lungdet.labels.formats.masks import open_mask
from lungdet.labels.study import load_study
from tests.writing import ORIGIN, SHAPE, SPACING

# Voxels 4..6, 8..10 and 3..4, and voxels 14..16, 2..3 and 8..9.
FIRST, SECOND = np.s_[4:7, 8:11, 3:5], np.s_[14:17, 2:4, 8:10]
FIRST_BOX, SECOND_BOX = [34, 45.4, -93, 2.4, 1.8, 4], [42, 41.5, -83, 2.4, 1.2, 4]


def mask(first=1, second=0):
    values = np.zeros(SHAPE, np.uint8)
    values[FIRST], values[SECOND] = first, second
    return values


def write(path, content):
    """Text, bytes, or anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def roi(centre=(1, 2, 3), side=6, **more):
    return {"type": "ROI", "coordinateSystem": "LPS", "center": list(centre), "size": [side] * 3, **more}


def write_markups(path, *markups):
    return write(path, {"markups": markups})


def write_segmentation(path, layers, segments):
    """A .seg.nrrd as Slicer saves it. Each segment is a name, a layer and a value."""
    directions = " ".join(f"({','.join(map(str, row))})" for row in np.diag(SPACING))
    stacked = len(layers) > 1
    lines = ["NRRD0004", "type: unsigned char", f"dimension: {3 + stacked}", "space: left-posterior-superior"]
    lines += [f"sizes: {f'{len(layers)} ' * stacked}{' '.join(map(str, layers[0].shape))}"]
    lines += [f"space directions: {'none ' * stacked}{directions}", f"kinds: {'list ' * stacked}domain domain domain"]
    lines += ["encoding: gzip", f"space origin: ({','.join(map(str, ORIGIN))})"]
    for index, (name, layer, value) in enumerate(segments):
        lines += [f"Segment{index}_ID:=Segment_{index + 1}", f"Segment{index}_Name:={name}"]
        lines += [f"Segment{index}_Layer:={layer}", f"Segment{index}_LabelValue:={value}"] * (layer is not None)
    return write(path, "\n".join([*lines, "", ""]).encode() + gzip.compress(np.array(layers, np.uint8).tobytes("F")))


def load(scans, annotations, **options):
    return load_study(dataset_dir=scans, annotations=annotations, options=LabelOptions(**options))


def boxes(cases):
    return {case.source.scan_id: case.nodules.boxes.round(4).tolist() for case in cases}


def only_case(study):
    assert study.problems == []
    (case,) = study.training
    return case


def messages(events):
    return " ".join(event.message for event in events)


def read_mask(path):
    """A box for each connected region, without the choice of structures or classes."""
    return findings_of(open_mask(path, LabelOptions())[0].read(None).annotations)


def read_markups(path):
    """The boxes of the visible markups."""
    annotations = open_markups(path, LabelOptions())[0].read(None).annotations
    return findings_of([one for one in annotations if one.role == "nodule"])
