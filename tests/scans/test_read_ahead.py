import sys

import pytest

from tests.running import python
from tests.writing import chest, write_series

# In a process of its own, as nothing is forked once torch has been imported.
PROGRAM = """
import sys
from pathlib import Path
from lungdet.scans import dicom
from lungdet.scans.discovery import find_scans
from lungdet.scans.read_ahead import read_headers_ahead
from lungdet.anatomy.reading import read_scan

read_headers_ahead(Path(sys.argv[2])).join()
parsed, parse = [], dicom.parse
dicom.parse = lambda path, *rest: parsed.append(path) or parse(path, *rest)
print(read_scan(*find_scans(Path(sys.argv[1]))).hu.sum(dtype=int), len(parsed))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="headers are read ahead only on Linux")
@pytest.mark.parametrize("fails", [False, True])
def test_headers_that_were_read_ahead_are_not_parsed_again_and_a_failure_is_harmless(tmp_path, fails):
    paths = write_series(tmp_path)
    done = python("-c", PROGRAM, tmp_path, tmp_path / "missing" if fails else tmp_path)
    assert (done.stdout.split(), done.stderr) == ([str(chest().sum(dtype=int)), str(len(paths) if fails else 0)], "")
