"""Merging the annotations that several readers made of one nodule."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from lungdet.labels import outlines
from lungdet.labels.common import Annotation
from lungdet.records import Findings, Review

LUNA16_READERS, LUNA16_MIN_READERS = 4, 3
SAME_POINT_MM = 3.0  # two points that are closer mark one nodule
LARGEST_SIZE_RATIO = 3.0  # beyond it, the smaller of two annotations is a nodule of its own


@dataclass(frozen=True, eq=False)
class Consensus:
    """The annotations of one scan."""

    nodules: list[Annotation]  # each with its votes
    excluded: Findings
    readers: int  # how many are known to have read the scan
    named: bool  # whether the annotations say who made them
    merged: int  # how many annotations went into another
    review: Review | None = None  # without the rows of each nodule


def merge(
    files: Sequence[Sequence[Annotation]], stated_readers: int = 0, file_readers: Iterable[str] = ()
) -> Consensus:
    """`files` are the annotations of each label file of one scan. `file_readers` made them, the empty ones too."""
    everything = [annotation for own in files for annotation in own]
    marked = [annotation for annotation in everything if annotation.role == "nodule"]
    names = {*file_readers, *(annotation.reader for annotation in marked)} - {""}
    if len(names) < 2 and stated_readers < 2:  # one name on every file is often a program's default
        marked = [replace(annotation, reader="") for annotation in marked]
    nodules = [_mean([marked[index] for index in group]) for group in _groups(marked)]
    most_votes = max((nodule.votes for nodule in nodules), default=0)
    readers = stated_readers or max(len(names), most_votes)
    if not names and len(files) == LUNA16_READERS and most_votes >= LUNA16_MIN_READERS:  # a file for each reader
        readers = max(readers, len(files))
    excluded = Findings.of([annotation.box for annotation in everything if annotation.role != "nodule"])
    return Consensus(nodules, excluded, readers, bool(names), len(marked) - len(nodules))


def default_min_readers(scans: Sequence[Consensus]) -> list[int]:
    """For each scan, LUNA16's rule where four read it, and otherwise 1."""
    # A reader who finds nothing often leaves no row and no file, so the other scans count too.
    counts = [scan.readers for scan in scans if scan.nodules]
    four_is_usual = counts.count(LUNA16_READERS) >= len(counts) / 2 and max(counts, default=0) == LUNA16_READERS
    return [
        LUNA16_MIN_READERS if scan.readers == LUNA16_READERS or (four_is_usual and scan.named) else 1 for scan in scans
    ]


def _groups(annotations: Sequence[Annotation]) -> list[list[int]]:
    """The indices of each nodule's annotations. The closest pairs are joined first."""
    boxes = np.array([annotation.box for annotation in annotations]).reshape(-1, 6)
    radii = boxes[:, 3:].mean(axis=1) / 2
    pairs = []
    for first, annotation in enumerate(annotations):
        distances = np.linalg.norm(boxes[:first, :3] - boxes[first, :3], axis=1)
        near = set(np.flatnonzero(distances < radii[:first] + radii[first]).tolist())
        if annotation.nodule:
            near |= {other for other in range(first) if annotations[other].nodule}
        pairs += [(distances[o], o, first) for o in near if _is_same(annotation, annotations[o], distances[o])]
    group_of = {index: [index] for index in range(len(annotations))}
    for _, first, second in sorted(pairs):
        one, other = group_of[first], group_of[second]
        if one is not other and not _conflict(annotations, one, other):
            one += other
            group_of |= dict.fromkeys(other, one)
    return [sorted(group) for index, group in group_of.items() if index == min(group)]


def coincide(a: Annotation, b: Annotation) -> bool:
    """Whether two annotations are at one place and of a similar size, whatever their readers and classes."""
    distance = float(np.linalg.norm(a.box[:3] - b.box[:3]))
    return _is_same(Annotation(a.box, a.measured), Annotation(b.box, b.measured), distance)


def _is_same(a: Annotation, b: Annotation, distance: float) -> bool:
    if a.nodule and b.nodule:
        return a.nodule == b.nodule
    if a.layer and a.layer == b.layer:
        return False
    sizes = sorted(float(one.box[3:].mean()) for one in (a, b) if one.measured)
    if a.reader and b.reader and a.reader != b.reader:
        return True  # LUNA16's rule: the two balls overlap
    # They may be neighbours that one reader marked, so they must nearly coincide.
    if not sizes:
        return a.label == b.label and distance < SAME_POINT_MM
    return a.label == b.label and distance < sizes[-1] / 2 and sizes[-1] <= LARGEST_SIZE_RATIO * sizes[0]


def _conflict(annotations: Sequence[Annotation], one: list[int], other: list[int]) -> bool:
    """Whether joining two groups would make one nodule of what a reader drew as two."""
    for first, second in product(one[:50], other[:50]):
        a, b = annotations[first], annotations[second]
        same_reader = (a.reader and a.reader == b.reader) or (a.layer and a.layer == b.layer)
        if same_reader and not _is_same(a, b, float(np.linalg.norm(a.box[:3] - b.box[:3]))):
            return True
    return False


def _mean(group: Sequence[Annotation]) -> Annotation:
    """The mean centre, size and outline, and the class that most gave."""
    if len(group) == 1:
        return group[0]
    measured = [annotation for annotation in group if annotation.measured] or group
    votes = {annotation.reader or index: annotation.votes for index, annotation in enumerate(group)}
    label = Counter(sorted(annotation.label or 0 for annotation in group)).most_common(1)[0][0]
    box = np.mean([annotation.box for annotation in measured], axis=0)
    draw = partial(outlines.consensus, [annotation.draw for annotation in group])
    rows = tuple(row for annotation in group for row in annotation.rows)
    return replace(measured[0], box=box, label=label, votes=sum(votes.values()), draw=draw, rows=rows)
