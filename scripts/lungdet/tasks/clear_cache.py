"""Removing the copies of scans that training has cached."""

import logging

from lungdet.preprocess.cache_folder import cache_folder, trim_cache
from lungdet.settings import Settings

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    """Other files in the folder stay."""
    folder = cache_folder(settings.cache_dir)
    log.info("Removed %.1f MB of cached scans from %s.", trim_cache(folder, 0) / 1e6, folder)
