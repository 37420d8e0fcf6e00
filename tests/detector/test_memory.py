import platform

import pytest

from lungdet.cohort import loop as cohort
from tests.running import SHIPPED, python, run

# Every hundredth block stays, so that the heap has holes but cannot shrink.
FRAGMENTED_HEAP = """
from lungdet.detector.cpu.memory import release_freed_memory

def resident_pages():
    return int(open("/proc/self/statm").read().split()[1])

kept = [b"x" * (50_000 + number) for number in range(4000)][99::100]
before = resident_pages()
release_freed_memory({kept_bytes})
print(resident_pages() / before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be asked to release memory")
@pytest.mark.parametrize(("kept_bytes", "least", "most"), [(100_000_000, 0, 0.5), (1_000_000_000, 0.95, 1.05)])
def test_the_holes_of_a_200_mb_heap_go_back_to_the_system_only_above_the_limit(kept_bytes, least, most):
    done = python("-c", FRAGMENTED_HEAP.format(kept_bytes=kept_bytes), MALLOC_MMAP_THRESHOLD_="1000000")
    assert done.returncode == 0, done.stderr
    assert least < float(done.stdout) < most


def test_memory_is_released_after_each_scan(phantoms, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(cohort, "release_freed_memory", lambda: calls.append(None))
    (scans := tmp_path / "scans").mkdir()
    for scan in sorted(phantoms.parent.glob("phantom-*.nii.gz"))[:2]:
        (scans / scan.name).write_bytes(scan.read_bytes())
    run("detect", weights=str(SHIPPED), input=str(scans), output_dir=str(tmp_path / "found"), measurement=False)
    assert len(calls) == 2
