"""The folder of cached scans: where it is, and keeping it private and within its size."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

# An entry's two files, or what a killed run left of one. Other files in the folder are the user's.
_OURS = re.compile(r"\.?([0-9a-f]{32})\.(npy|npz|partial)")


def cache_folder(given: str | Path | None = None) -> Path:
    """The key `cache_dir`, or else the user's own cache."""
    return Path(given or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lungdet")


def trim_cache(folder: Path, limit_bytes: float) -> int:
    """Remove the entries that were used longest ago until the rest fit, and return the bytes that this freed."""
    entries: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for path in folder.glob("*"):
        if name := _OURS.fullmatch(path.name):
            with suppress(OSError):  # another run has removed it, or it is another user's
                status = path.stat()
                if status.st_mode & 0o077:  # earlier versions let others read it
                    path.chmod(0o600)
                entries[name[1]][path] = status

    total = freed = 0
    for files in sorted(entries.values(), key=lambda files: -max(status.st_mtime for status in files.values())):
        total += sum(status.st_size for status in files.values())
        if total <= limit_bytes:
            continue
        for path, status in files.items():
            with suppress(OSError):
                path.unlink()
                freed += status.st_size
    return freed
