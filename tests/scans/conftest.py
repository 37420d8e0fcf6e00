import pytest

from lungdet.scans import reading
from lungdet.scans.plausibility import Assessment


@pytest.fixture
def without_plausibility(monkeypatch):
    """For tests of reading alone: `chest()` has no anatomy."""
    monkeypatch.setattr(reading, "check_plausibility", lambda *_: Assessment([], None))
