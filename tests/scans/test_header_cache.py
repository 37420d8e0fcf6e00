"""The header of an ordinary DICOM slice is parsed once."""

import os

import numpy as np
import pytest

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.scans import dicom
from lungdet.scans.dicom import read_header
from lungdet.scans.discovery import find_scans
from lungdet.scans.reading import open_scan
from lungdet.scans.series import read_frames
from tests.writing import chest, ct_slices, write_series


def test_finding_reading_and_numbering_a_series_parses_each_header_once(tmp_path, monkeypatch):
    paths, parsed, parse = write_series(tmp_path), [], dicom.parse
    monkeypatch.setattr(dicom, "remembered", {})
    monkeypatch.setattr(dicom, "parse", lambda path, *rest: parsed.append(path) or parse(path, *rest))
    (source,) = find_scans(tmp_path)
    np.testing.assert_array_equal(read_scan(source).hu, chest())
    assert len(read_frames(source)) == len(paths)
    assert sorted(parsed) == sorted(paths)


def test_only_so_many_headers_are_remembered(tmp_path, monkeypatch):
    write_series(tmp_path)
    monkeypatch.setattr(dicom, "remembered", {})
    monkeypatch.setattr(dicom, "_MOST_REMEMBERED", 5)
    np.testing.assert_array_equal(read_scan(*find_scans(tmp_path)).hu, chest())
    assert 0 < len(dicom.remembered) <= 5


def test_a_changed_header_is_seen_though_the_file_keeps_its_size_and_time(tmp_path):
    (path,) = write_series(tmp_path, ct_slices()[:1])
    assert read_header(path).frames[0].intercept == -1024
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"-1024", b"-1000"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read_header(path).frames[0].intercept == -1000


def test_a_file_that_is_cut_short_after_its_header_was_read_fails(tmp_path):
    last = write_series(tmp_path)[-1]
    image = open_scan(*find_scans(tmp_path))
    last.write_bytes(last.read_bytes()[:-2])
    with pytest.raises(LungdetError, match=f"{last.name} cannot be decoded"):
        image.read()
