import pytest

from tests.writing import write_volume


@pytest.fixture
def scan(tmp_path):
    """A folder with the one scan a.nii.gz."""
    return write_volume(tmp_path / "scans" / "a.nii.gz").parent
