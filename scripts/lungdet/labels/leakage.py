"""How weights remember whom they were trained on, without revealing anyone.

A PatientID is short, so its plain hash gives it away to anyone who tries all. Weights therefore store these traces:

    k:<key>:<hash>  a patient's id, hashed with a secret that stays in the account of the user who trained
    u:<hash>        a series UID, which cannot be guessed
    s:<hash>        a scan's `content_digest`
    <hash>          a patient of the public LIDC-IDRI; in weights from before format 3, any patient
"""

import hmac
import logging
import os
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path

from filelock import FileLock

from lungdet.errors import WriteError
from lungdet.files import atomic
from lungdet.identities import lidc_patients
from lungdet.records import Source
from lungdet.scans.reading import content_digest

logger = logging.getLogger(__name__)


def traces(sources: Iterable[Source] = (), hashes: Iterable[str] = ()) -> tuple[str, ...]:
    """What weights store for these scans, and for `hashes`: identities, or what earlier weights stored."""
    found = {part for one in hashes for part in one.split("+")}
    for source in sources:
        found |= source.identities | _scan_traces(source)
    plain = {one for one in found if ":" not in one and one not in lidc_patients()}
    if plain:
        found = (found - plain) | _keyed(plain, _read_secret() or _make_secret())
    return tuple(sorted(found))


def seen_in(stored: Collection[str], sources: Iterable[Source]) -> list[Source]:
    """The scans that weights with these traces were trained on, or whose patients they were."""
    known = {part for one in stored for part in one.split("+")}
    has_scans = any(one.startswith("s:") for one in known)
    return [s for s in sources if knows(known, s.identities) or (has_scans and known & _scan_traces(s))]


def knows(stored: Collection[str], identities: Collection[str]) -> bool:
    """Whether the traces hold one of a patient's identities."""
    if secret := _read_secret():
        identities = {*identities, *_keyed(identities, secret)}
    return any(one in stored for one in identities)


def has_foreign_secret(stored: Iterable[str]) -> bool:
    """Whether some patients were hashed in another account. They are then recognised only by their very scans."""
    keyed = [one for one in stored if one.startswith("k:")]
    secret = _read_secret()
    return any(not secret or not one.startswith(_prefix(secret)) for one in keyed)


def secret_file() -> Path:
    """Not in the cache, which may be cleared."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "lungdet" / "secret"


def _scan_traces(source: Source) -> set[str]:
    found = {f"u:{one}" for one in source.uid_hashes}
    if digest := content_digest(source):
        found.add(f"s:{digest}")
    return found


def _prefix(secret: bytes) -> str:
    return f"k:{_hash(secret, '')[:6]}:"


def _keyed(hashes: Iterable[str], secret: bytes) -> set[str]:
    prefix = _prefix(secret)
    return {prefix + _hash(secret, one) for one in hashes}


def _hash(secret: bytes, text: str) -> str:
    return hmac.digest(secret, text.encode(), "sha256").hex()[:16]


def _read_secret() -> bytes:
    try:
        return secret_file().read_bytes().strip()
    except OSError:
        return b""


def _make_secret() -> bytes:
    path, secret = secret_file(), secrets.token_hex(32).encode()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # ranks start together
            if earlier := _read_secret():
                return earlier
            with atomic(path, private=True) as stream:
                stream.write(secret)
    except (OSError, WriteError, NotImplementedError):
        logger.warning(
            "%s cannot be written, so evaluation will recognise the training scans, but not their patients' other "
            "scans. Set XDG_STATE_HOME to a folder of your own.",
            path,
        )
    return secret
