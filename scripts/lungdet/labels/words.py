"""What the words in the name of a file, a segment or a structure say about it."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

Meaning = Literal["nodule", "negative", "anatomy", "generic", "unknown"]

MASK_WORDS = re.compile(r"(masks?|segs?|segmentations?|labels?|labelmaps?|gt|groundtruth|annotations?)(tr|ts)?")
IMAGE_WORDS = re.compile(r"images?|imaging|img|ct|volume|vol|scan|orig")
READER = re.compile(
    r"(?<![a-z])(?:reader|radiologist|rad|rater|annotator|observer|expert|reviewer|doctor)[ _.-]?(\d+|[a-z](?![a-z]))",
    re.IGNORECASE,
)
_NODULE = re.compile(
    r"(micro|lung)?(nodul|tumo|lesion|neoplas|cancer|carcinom|metasta|malignan|opacit)[a-z]*|mass(es)?|i?gtv[a-z]?"
    r"|nod|gg[no]|glass|groundglass|(sub|part|non|semi)?solid|calcified|benign|nsclc|findings?"
)
_NEGATIVE = re.compile(
    r"\b((non|not|no|not a) ?(nodule|lesion|tumou?r)s?|false positive|fp|reject(ed)?|ignored?|excluded?|unsure)\b"
)
_ANATOMY = re.compile(
    r"(lung|lobe|heart|o?esophagu|cord|spinal|spine|vertebra|rib|bone|trachea|bronch|airway|carina|vessel|arter|vein"
    r"|aorta|liver|kidney|spleen|body|skin|external|pleura|mediastin|diaphragm|muscle|effusion|background|couch"
    r"|anatom)"
    r"(s|e|y|ies|us|i|um|l|mask)?"
)
# Slicer's default names among them: R, F, L, C, OC and CC for markups, and Segment_1.
_GENERIC = re.compile(r"\d+|[rflpc]|oc|cc|roi|segment|markups[a-z]*|points?|line|tissue|foreground|target|class")


def words(name: str) -> list[str]:
    """The runs of letters and of digits, in lower case."""
    return re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", name).casefold())


def meaning(*names: str) -> Meaning:
    """What a structure with these names is. The first name that says so decides."""
    parts = [words(READER.sub("", name)) for name in names]
    for own in parts:
        if _NEGATIVE.search(" ".join(own)):
            return "negative"
        if any(map(_NODULE.fullmatch, own)):
            return "nodule"
        if any(map(_ANATOMY.fullmatch, own)):
            return "anatomy"
    is_generic = not parts or all(_GENERIC.fullmatch(word) or MASK_WORDS.fullmatch(word) for word in parts[0])
    return "generic" if is_generic else "unknown"


def with_coded_type(names: Sequence[str], coded: Sequence[str]) -> tuple[str, ...]:
    """A structure's free names and its coded types. A type comes first where it says more: "Left lobe" is a nodule."""
    own, kind = meaning(*names), meaning(*coded)
    comes_first = (own == "anatomy" and kind == "nodule") or (own == "generic" and kind == "unknown")
    return tuple(filter(None, dict.fromkeys((*coded, *names) if comes_first else (*names, *coded))))


def reader_in(name: str) -> str:
    """The reader that a name such as `a_rad2` gives, or nothing."""
    found = READER.findall(name)
    return f"reader {found[-1].lower().lstrip('0')}" if found else ""
