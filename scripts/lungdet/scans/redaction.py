"""Removes paths, which can contain a patient's name, from the messages about a scan."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from lungdet.records import Source

_SUFFIX = r"(?i:(?:\.(?:nii|gz|mh[ad]|nrrd|nhdr|z?raw|hdr|img|dcm|dicom|ima|zip|tar|tgz|xz|bz2|7z|rar))+)(?!\w)"
_ABSOLUTE_PATH = r"(?<![\w/.])(?:/(?=[^\s/][^/]*/)|[A-Za-z]:\\)"
_QUOTED_FILE = rf"""(?<=['"])\w[^'"]*?{_SUFFIX}(?=['"])"""
_BARE_FILE = rf"(?<![\w.-])\w[^\s'\"]*?{_SUFFIX}"


def without_paths(message: str, source: Source, replacement: str, files: Iterable[Path] = ()) -> str:
    """Replace every path and scan file name, and the scan's id where it starts the message.

    `files` are the scan's files other than those in `source`.
    """
    paths = [source.path, *source.files, *files]
    folders = {text for path in (source.path, source.path.parent) if path.name for text in _spellings(path)}
    known = {text for path in paths if path.name and _may_occur(path.name, message) for text in _spellings(path)}
    known |= {path.name for path in paths if path.suffix[1:2].isalpha() and path.name in message}
    known.add(os.path.realpath(source.path))
    # A name may contain spaces and punctuation. So an unknown path ends at a scan file's suffix, or with the message.
    unknown = rf"(?:(?<!\w)(?:{_any_of(folders)})[/\\]|{_ABSOLUTE_PATH})(?:.*?{_SUFFIX}(?![/\\])|.*?(?=\.?\Z))"
    patterns = [
        rf"(?<!\w)(?:{_any_of(known)})(?:[/\\!:](?=\S).*?{_SUFFIX}(?![/\\])|(?![\w/\\]))",
        unknown,
        rf"\A{re.escape(source.scan_id)}(?=:| (?:has|is|holds) )",
        _QUOTED_FILE,
        _BARE_FILE,
    ]
    return re.sub("|".join(patterns), lambda _: replacement, message, flags=re.DOTALL)


def _may_occur(name: str, message: str) -> bool:
    return name in message or repr(name)[1:-1] in message


def _spellings(path: Path) -> set[str]:
    """As given and absolute, each also as an OSError quotes it."""
    texts = {str(path), str(path.absolute()), os.path.realpath(path)}
    return texts | {repr(text)[1:-1] for text in texts}


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest of `texts`, and never matches if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
