"""Whose scan each one is, where an anonymiser has spoilt the PatientID or a table says better."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lungdet.identities import is_placeholder, patient_hash
from lungdet.labels.common import Labels
from lungdet.records import Source
from lungdet.scans.dicom import read_header
from lungdet.scans.formats import stem

logger = logging.getLogger(__name__)

_MOST_IN_A_PATIENTS_FOLDER = 6
_COLLECTION = re.compile(
    r"(subset|batch|part|fold|site|cent(re|er)|cohort|group|train(ing)?|val(idation)?|test(ing)?|images|scans|volumes|"
    r"nifti|data|positive|negative)s?([ _-].*|\d*|[a-z]|t[rs])",
    re.IGNORECASE,
)
_RECONSTRUCTION = re.compile(
    r"[/_ .-](lung|soft|sharp|smooth|bone|standard|std|mediastin\w+|thin|thick|[bi]r?\d\d[fsd]|[\d.]+mm)(?![^/_ .-])",
    re.IGNORECASE,
)


def with_true_patients(sources: Sequence[Source], labels: Mapping[str, Sequence[Labels]]) -> dict[str, Source]:
    """The scans by their ids. One whose PatientID tells nobody apart takes its table's patient, or else its study."""
    # By the PatientID: whom a column beside the scan's name calls its patient.
    people: dict[str | None, set[str]] = defaultdict(set)
    for source in sources:
        rows = [one for one in labels.get(source.scan_id, ()) if one.name not in ("", one.patient)]
        people[source.patient] |= {one.patient.casefold() for one in rows if one.patient}

    true, spoilt = {}, 0
    for source in sources:
        is_spoilt = source.patient is not None and (_has_placeholder(source) or len(people[source.patient]) > 1)
        if source.patient is None or is_spoilt:
            stated = [one.patient for one in labels.get(source.scan_id, ()) if one.patient]
            name = next((one for one in stated if not is_placeholder(one)), source.study)
            source = replace(source, patient=patient_hash(name) if name else None)
        true[source.scan_id] = source
        spoilt += is_spoilt
    if spoilt:
        logger.warning(
            "%d scan(s) have a PatientID that several people share, such as Anonymous. Each takes the patient that its "
            "table names, or else each study counts as one patient.",
            spoilt,
        )
    return true


def _has_placeholder(source: Source) -> bool:
    """A data list may have named the patient in place of the header."""
    if not source.files:
        return False
    header = read_header(source.files[0])
    return header is not None and header.has_placeholder and header.patient == source.patient


def other_reconstructions(sources: Sequence[Source], of: Sequence[Source], root: Path) -> set[Source]:
    """Those of all `sources` that may show the same chest as one in `of`. Of a converted scan only its path tells."""
    scans_in = Counter(folder for source in sources for folder in (source.path, *source.path.parents))
    with_converted = {source.path.parent for source in sources if not source.files and source.patient is None}
    patient_folders = {
        folder
        for folder in with_converted - {root}
        if scans_in[folder] <= _MOST_IN_A_PATIENTS_FOLDER and not _COLLECTION.fullmatch(folder.name)
    }

    def marks(source: Source) -> set[object]:
        found: set[object] = {*patient_folders.intersection((source.path, *source.path.parents))}
        if source.patient:
            found.add(source.group)
        if source.study:
            found.add(source.study)
        if not source.files:
            found.add(_RECONSTRUCTION.sub("", str(source.path.with_name(stem(source.path.name)))))
        return found

    known = set().union(*map(marks, of))
    return {source for source in sources if marks(source) & known}
