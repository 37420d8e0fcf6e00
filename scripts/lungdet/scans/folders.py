"""Listing the files in a tree of folders and zip archives."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.scans.storage import access_error, archive_of, folders_in, is_file, is_folder, members

_HIDDEN = (".", "__MACOSX")


def walk(
    root: Path,
    locked: list[Path] | None = None,
    *,
    archives: bool = False,
    special: bool = False,
    visited: list[Path] | None = None,
) -> Iterator[list[Path]]:
    """The files of each folder in a tree, dead links included. Links are followed once, and hidden names skipped.

    Args:
        root: The top folder.
        locked: Collects the folders that cannot be listed. Without it, such a folder is an error.
        archives: Treat zip archives as folders. One that is empty or cannot be opened is listed as a file.
        special: Also list pipes, sockets and devices.
        visited: Collects the folders, so that the empty ones are known too.
    """
    visited = [] if visited is None else visited
    if archives and not is_folder(root) and archive_of(root):
        yield from _folders_in_archive(root, visited)
        return
    seen, waiting = set(), [root]
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            entries = _entries(folder)
        except LungdetError:
            if locked is None or folder == root:
                raise
            locked.append(folder)
            continue
        visited.append(folder)
        files, subfolders, packed = [], [], []
        for entry in entries:
            if is_folder(entry):
                subfolders.append(entry)
            elif archives and (inside := _zip_contents(entry, visited)):
                packed += inside
            elif special or is_file(entry) or not os.path.exists(entry):  # noqa: PTH110 (Path.exists may raise)
                files.append(entry)
        waiting += reversed(subfolders)
        yield files
        yield from packed


def siblings(file: Path) -> list[Path]:
    """The files in the same folder as `file`, itself included."""
    archive = archive_of(file.parent)
    if archive is None:
        return [entry for entry in _entries(file.parent) if not is_folder(entry)]
    return [other for other in members(archive) if other.parent == file.parent and not other.name.startswith(_HIDDEN)]


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(entry.name for entry in os.scandir(folder))
    except OSError as error:
        raise access_error(folder, error) from error
    return [folder / name for name in names if not name.startswith(_HIDDEN)]


def _zip_contents(file: Path, visited: list[Path]) -> list[list[Path]]:
    if file.suffix.lower() == ".zip":
        with suppress(LungdetError):  # reading it as a scan will report the cause
            return _folders_in_archive(file, visited)
    return []


def _folders_in_archive(root: Path, visited: list[Path]) -> list[list[Path]]:
    def is_listed(path: Path) -> bool:
        return path.is_relative_to(root) and not any(part.startswith(_HIDDEN) for part in path.relative_to(root).parts)

    if (archive := archive_of(root)) is None:
        return []
    folders = defaultdict(list)
    for file in filter(is_listed, members(archive)):
        folders[file.parent].append(file)
    if folders:
        visited += [*folders, *filter(is_listed, folders_in(archive))]
    return list(folders.values())
