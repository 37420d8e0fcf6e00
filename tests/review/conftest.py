import shutil
import threading

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.browsing import CHROMIUM, LAPTOP, chromium
from lungdet.geometry import ellipsoid, to_indices, voxel_spacing
from lungdet.records import Scan
from lungdet.review.desk import Desk
from lungdet.scans.phantoms import save_nifti
from lungdet.settings import Settings
from lungdet.tasks.review import listen
from tests.running import run

BALLS = np.array([[-22.0, 31.0, -118.0], [14.0, 58.0, -92.0], [18.0, 27.0, -121.0]])  # LPS mm
MIDDLE = np.array([-3.0, 44.0, -104.0])


def piece_of_lung(steps, balls=BALLS):
    """With solid balls of 9 mm. Each column of `steps` leads to the next voxel."""
    affine = np.eye(4)
    affine[:3, :3] = steps
    shape = tuple((np.array([84, 78, 72]) / voxel_spacing(affine)).astype(int))
    affine[:3, 3] = MIDDLE - steps @ (np.array(shape) - 1) / 2
    hu = np.full(shape, -850.0)
    for centre in balls:
        hu[ellipsoid(shape, to_indices(centre, affine), 4.5 / voxel_spacing(affine))] = 30
    hu = ndimage.gaussian_filter(hu, 0.6) + np.random.default_rng(0).normal(0, 15, shape)
    return Scan(hu.round().astype(np.int16), affine)


@pytest.fixture(scope="session")
def searched(tmp_path_factory):
    """The folder with scans/ and found/. The worklist is 007, 7, broken, empty and oblique."""
    folder, usual = tmp_path_factory.mktemp("review"), np.diag([0.8, 0.8, 1.5])
    turned = Rotation.from_euler("xyz", (12, -9, 17), degrees=True).as_matrix() @ usual
    flipped = np.array([[0, 0, -0.7], [0, -0.9, 0], [-1.5, 0, 0]])
    scans = {"007": (usual,), "7": (flipped,), "empty": (usual, ()), "oblique": (turned,)}
    for name, arguments in scans.items():
        save_nifti(piece_of_lung(*arguments), folder / "scans" / f"{name}.nii.gz")
    (folder / "scans" / "broken.nii.gz").write_bytes(b"<img src=x>")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="1 of 5 scans failed"):
        patch.chdir(folder)  # so that the results hold relative paths
        run("detect", input="scans", output_dir="found", threshold=0.5)
    return folder


@pytest.fixture
def found(searched, tmp_path):
    return shutil.copytree(searched / "found", tmp_path / "found")


@pytest.fixture
def serve():
    """Starts a server in this process, and gives its address."""
    servers = []

    def start(folder, **keys):
        server, url = listen(Desk(Settings.of({"review_dir": folder, **keys})), 0)
        servers.append((server, threading.Thread(target=server.run, daemon=True)))
        servers[-1][1].start()
        return url

    yield start
    for server, thread in servers:
        server.trigger.pull_trigger(lambda server=server: server.asyncore.close_all(server._map))
        thread.join()
        server.task_dispatcher.shutdown()


@pytest.fixture
def tab():
    """Opens an address in a new tab. No tab may raise an error, or ask anything of another machine."""
    if not CHROMIUM:
        pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    errors, requests = [], []
    with chromium() as browser:
        context = browser.new_context(viewport=LAPTOP)
        context.on("weberror", lambda error: errors.append(error.error.stack))
        context.on("request", lambda request: requests.append(request.url))

        def open_tab(url):
            page = context.new_page()
            page.goto(url)
            return page

        yield open_tab
    assert errors == [] and all(url.startswith("http://127.0.0.1:") for url in requests)
