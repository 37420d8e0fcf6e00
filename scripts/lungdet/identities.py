"""Ids of patients as hashes, so that scans can be grouped without their names."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

_PLACEHOLDER = re.compile(
    r"(anon(ym(ous|i[sz]ed)?)?|deidentified|removed|redacted|unknown|none|null|na|no|dummy)?(patient)?(id)?|0+|xx+",
    re.IGNORECASE,
)


def text_hash(text: str) -> str:
    """The hash of an id exactly as it is spelled. A short id can be found from it, by trying all."""
    return hashlib.sha256(text.strip().encode(errors="backslashreplace")).hexdigest()[:16]


def is_placeholder(patient: str) -> bool:
    """Whether a PatientID is one that anonymisers give to everybody."""
    return _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient)) is not None


def patient_hash(name: str) -> str:
    """The value of `Source.patient` for a patient id: several `text_hash` values, joined by "+".

    The first is of the id as it is spelled. The second is of the id without differences of case or Unicode form. The
    others are of its usual other spellings, because older weights store only the spelling that they were trained with.
    Do not compare two of these values: compare `Source.group` or `Source.identities`.
    """
    normalised = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    cases = (name, normalised, normalised.upper(), normalised.title())
    others = {unicodedata.normalize(form, text) for text in cases for form in ("NFC", "NFD")} - {name, normalised}
    spellings = [name] if name == normalised and not others else [name, normalised, *sorted(others)]
    return "+".join(map(text_hash, spellings))


@cache
def lidc_patients() -> dict[str, set[str]]:
    """From the hash of an LIDC-IDRI patient id or series UID to the hashes of that patient's id and series."""
    patients: dict[str, set[str]] = defaultdict(set)
    for line in Path(__file__).with_name("lidc_series.txt").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            number, series = line.split()
            patients[number] |= {text_hash(f"LIDC-IDRI-{number}"), series}
    return {one: hashes for hashes in patients.values() for one in hashes}
