"""From a scan's label files to its nodules and excluded findings, the same way for every format."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from lungdet.errors import LungdetError, suggest
from lungdet.labels import common
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, Unlabelled, joined, listed
from lungdet.labels.consensus import LUNA16_MIN_READERS, Consensus, coincide, default_min_readers, merge
from lungdet.labels.contours import join_slices
from lungdet.labels.organs import with_organs_named
from lungdet.labels.references import require_one_study
from lungdet.labels.slices import opened
from lungdet.labels.structures import all_names, chosen, matches
from lungdet.records import Case, Event, Findings, Review, Source

logger = logging.getLogger(__name__)


def _drawn(nodule: Annotation) -> Annotation:
    """With its outline packed, so that the masks of a whole study are not in memory at once."""
    outline = nodule.draw()
    return replace(nodule, draw=lambda: outline)


def _rejections(nodule: Annotation, path: Path, contents: Sequence[tuple[Labels, Content]]) -> list[Annotation]:
    """The rows in which reviews other than `path` reject this nodule."""
    rows = []
    for labels, content in contents:
        if labels.is_review and labels.path != path and nodule.role == "nodule":
            same = [one for one in content.annotations if coincide(nodule, one)]
            if not any(one.role == "nodule" for one in same):  # or else only a duplicate of it is rejected
                rows += [one for one in same if one.role == "rejected"]
    return rows


class Labeller:
    """Reads the labels of one study, and keeps what the user should be told about them."""

    def __init__(self, options: LabelOptions, *, has_scans: bool = True) -> None:
        self.options, self._has_scans = options, has_scans
        self.used_coordinates = False
        self._most_readers, self._failures = 1, 0
        self._names: set[tuple[str, ...]] = set()
        self._left_out: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._hidden: list[str] = []
        self._disputed: list[str] = []
        self._point_lists: list[str] = []
        self._doubts: dict[str, list[str]] = defaultdict(list)  # the messages of each kind

    def label(self, scans: Sequence[tuple[Case, Sequence[Labels]]]) -> list[Case]:
        """Each case with the labels from its files. A case without files stays as it is."""
        cases = [case for case, _ in scans]
        read = {}
        only_one_file = len({labels.path for _, files in scans for labels in files}) == 1
        for index, (case, files) in enumerate(scans):
            try:
                if files:
                    read[index] = self._consensus(case.source, files, only_one_file)
            except LungdetError as error:
                cases[index] = Unlabelled(case.source, reason=str(error))
                self._failures += 1
        for (index, scan), default in zip(read.items(), default_min_readers(list(read.values())), strict=True):
            cases[index] = self._labelled(cases[index], scan, self.options.min_readers or default)
        return cases

    def _labelled(self, case: Case, scan: Consensus, min_readers: int) -> Case:
        """Nodules that fewer than `min_readers` marked become excluded findings."""
        nodules = [nodule for nodule in scan.nodules if nodule.votes >= min_readers]
        doubtful = Findings.of([nodule.box for nodule in scan.nodules if nodule.votes < min_readers])
        excluded = joined(case.excluded, doubtful, scan.excluded)
        outlines = tuple(nodule.draw() for nodule in nodules)
        if not any(outlines):
            outlines = ()
        unsized = tuple(number for number, nodule in enumerate(nodules) if not nodule.measured)
        review = None
        if scan.review:
            review = replace(scan.review, of_nodules=tuple(nodule.rows for nodule in nodules))
        self._most_readers = max(self._most_readers, scan.readers)
        self._counts.update(merged=scan.merged, doubtful=len(doubtful), nodules=len(nodules), unmeasured=len(unsized))
        return Case(case.source, common.findings_of(nodules), excluded, outlines, unsized, review=review)

    def exclude(self, case: Case, files: Sequence[Labels]) -> Case:
        """Everything that these files mark is an excluded finding."""
        try:
            contents = self._read(case.source, files)
        except LungdetError as error:
            return Unlabelled(case.source, reason=str(error))
        found = [one.box for _, content in contents for one in content.annotations if one.role != "rejected"]
        return replace(case, excluded=joined(case.excluded, Findings.of(found)))

    def _read(self, source: Source, files: Sequence[Labels]) -> list[tuple[Labels, Content]]:
        def read(*ranks: str) -> list[tuple[Labels, Content]]:
            return [(one, one.read(source if self._has_scans else None)) for one in files if one.rank in ranks]

        require_one_study(files, source)
        try:
            contents = read("original") or read("copy")
        except LungdetError as error:
            if {"original", "copy"} - {labels.rank for labels in files}:
                raise
            logger.warning("%s The SEG files of %s are used instead.", error, source.scan_id)
            contents = read("copy")
        contents = (contents + read("ordinary")) or read("companion")
        self.used_coordinates |= any(content.used_coordinates for _, content in contents)
        return contents

    def _consensus(self, source: Source, files: Sequence[Labels], only_one_file: bool) -> Consensus:
        contents = self._read(source, files)
        scan = cache(lambda: opened(source if self._has_scans else None))
        if not (self.options.structures or self.options.has_classes):
            contents = [(labels, with_organs_named(content, str(labels), scan)) for labels, content in contents]
        self._names.update(names for _, content in contents for names in all_names(content))
        kept, left_out = chosen([(str(labels), content) for labels, content in contents], self.options)
        most = common.MOST_ANNOTATIONS
        if sum(map(len, kept)) > most:
            raise LungdetError(f"{files[0]} has over {most} labels for one scan. Check that it is the right file.")
        self._left_out |= left_out
        warned: list[Content | Annotation] = [
            *(content for _, content in contents),
            *(one for own in kept for one in own),
        ]
        for warning in filter(None, (one.warning for one in warned)):
            self._doubts[warning.kind].append(warning.message)
        disputed: set[Annotation] = set()
        for (labels, _), own in zip(contents, kept, strict=True):
            for index, one in enumerate(own):
                if rows := _rejections(one, labels.path, contents):
                    own[index] = replace(one, role="excluded")
                    disputed.update(rows)
            if any(one.role == "hidden" for one in own):
                self._hidden.append(str(labels))
            if own and labels.path.suffix.lower() == ".fcsv":
                self._point_lists.append(str(labels))
            self._counts["measured"] += sum(one.measured and one.role == "nodule" for one in own)
        if disputed:
            self._disputed.append(source.scan_id)
        rejected = sum(a.role == "rejected" for _, content in contents for a in content.annotations)
        self._counts["rejected"] += rejected - len(disputed)
        # One of LIDC-IDRI's SEG files holds a single outline. Given alone, it is not meant to be outvoted.
        readers = [content.readers for _, content in contents if not (only_one_file and content.naming == "segments")]
        merged = merge(join_slices(kept, scan), max(readers, default=0), {content.reader for _, content in contents})
        if reviews := [labels for labels, _ in contents if labels.is_review]:
            typed = tuple(row for _, content in contents for row in content.rows)
            merged = replace(merged, review=Review(typed, (), is_blind=all(labels.is_blind for labels in reviews)))
        return replace(merged, nodules=[*map(_drawn, merged.nodules)])

    def require_keys_used(self) -> None:
        """Raise for a key that had no effect. Labels that could not be read may have needed it."""
        options = self.options
        if self._failures:
            return
        if options.min_readers and options.min_readers > self._most_readers:
            raise LungdetError(
                f"--min_readers is {options.min_readers}, but the labels show at most {self._most_readers} reader(s) "
                "of a scan, so no nodule would be left. Lower it, or remove it."
            )
        if options.coordinates and not self.used_coordinates:
            raise LungdetError(
                f"--coordinates {options.coordinates} has no effect, because these labels state their own coordinates. "
                "Remove it: it is for tables and data lists that do not."
            )
        if options.structures and len(self._unknown_structures()) == len(options.structures):
            shown = sorted({names[0] for names in self._names})
            raise LungdetError(
                f"--structures {','.join(options.structures)} names nothing in the labels, which have "
                f"{listed([*map(repr, shown)], 40) or 'no names'}.{suggest(options.structures[0], shown)} "
                "Correct it, or remove it."
            )

    def _unknown_structures(self) -> list[str]:
        patterns = self.options.structures or ()
        return [pattern for pattern in patterns if not any(matches(pattern, names) for names in self._names)]

    def conclude(self) -> list[Event]:
        """Log how the labels were read, and return the warnings."""
        counts = self._counts
        warnings = {kind: listed([*dict.fromkeys(own)], 5, " ") for kind, own in self._doubts.items()}
        if counts["merged"]:
            logger.info("%d label(s) mark the same nodule as another, and were merged with it.", counts["merged"])
        if counts["doubtful"]:
            least = self.options.min_readers or LUNA16_MIN_READERS
            message = "%d finding(s) have fewer than %d readers, so they are excluded findings (see --min_readers)."
            logger.log(logging.INFO if counts["nodules"] else logging.WARNING, message, counts["doubtful"], least)
        if counts["rejected"]:
            logger.info("%d row(s) are marked as rejected, so they are background.", counts["rejected"])
        if self._left_out:
            logger.info("Not taken as nodules: %s (see --structures).", listed(sorted(map(repr, self._left_out))))
        if count := counts["unmeasured"]:
            warnings["assumed_size"] = f"{count} nodule(s) have no size. They are measured for training and evaluation."
        if self._disputed:
            warnings["reviewers_disagree"] = (
                f"The reviewers disagree in {len(self._disputed)} scan(s): {listed(self._disputed, 5)}. A nodule that "
                "another file rejects is an excluded finding. Agree on one verdict."
            )
        if self._hidden:
            warnings["hidden_labels"] = (
                f"Markups that are hidden in 3D Slicer are excluded findings, not nodules: {listed(self._hidden)}. "
                "Show those that are nodules, and delete the others."
            )
        if self._point_lists and counts["measured"]:
            warnings["sizes_lost"] = (
                f"{listed(self._point_lists)}: the other labels have sizes, but .fcsv keeps only points, even of an "
                "ROI or a line. Save it from 3D Slicer as .mrk.json."
            )
        if self._names and (unknown := self._unknown_structures()):
            warnings["unknown_structure"] = f"No label is named {listed(unknown)}, which --structures asks for."
        return [Event(kind, message) for kind, message in warnings.items()]
