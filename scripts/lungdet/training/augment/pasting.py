"""The transform that pastes nodules, and where it gets them."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import from_corners, transform_boxes, transform_points
from lungdet.preprocess.cache import Prepared
from lungdet.records import Case, Domain
from lungdet.training.augment.copying import Copier, labelled_lesions
from lungdet.training.augment.insertion import Host, Inserter
from lungdet.training.augment.patches import Patch
from lungdet.training.augment.stamps import Stamp, labelled_stamps, library_stamps

log = logging.getLogger(__name__)


def allowed_stamps(folder: Path, held_out: set[str]) -> list[Stamp]:
    """A library's nodules, without those of held-out patients."""
    library = library_stamps(folder)
    allowed = [stamp for stamp in library if held_out.isdisjoint(stamp.patient)]
    log.info("Library: %d nodules, less %d of held-out patients.", len(library), len(library) - len(allowed))
    return allowed


class RandPasteNodulesd:
    """Pastes labelled, library and drawn nodules into the lung, and decoys without a label.

    For other lesions than lung nodules it copies only the labelled ones, into tissue like that around them.

    Args:
        enabled: False makes it do nothing.
        library: A folder of real nodules from other patients. Those of held-out patients are left out.
        nodules: The smallest and the largest number to try in a patch.
    """

    def __init__(
        self, *, enabled: bool = True, library: str | Path | None = None, nodules: tuple[int, int] = (2, 6)
    ) -> None:
        if library and not enabled:
            raise LungdetError("library gives nodules to paste, but insertion is False. Give only one of the two.")
        self.enabled, self.library, self.nodules = enabled, library, nodules
        self.inserter: Inserter | Copier | None = None
        self.patients: set[str] = set()

    def collect(
        self, scans: Iterable[tuple[Case, Prepared]], classes: int, held_out: set[str], domain: Domain = "lung_nodules"
    ) -> None:
        """The dataset calls this once, with its scans that have nodules."""
        if not self.enabled:
            return
        if domain != "lung_nodules":
            if self.library:
                raise LungdetError(f"A library holds lung nodules, but domain is {domain}. Leave out --library.")
            lesions = [lesion for case, prepared in scans for lesion in labelled_lesions(case, prepared.scan)]
            self.inserter = Copier(lesions, self.nodules) if lesions else None
            return
        stamps = [stamp for case, scan in scans for stamp in labelled_stamps(case, scan.scan, scan.resolution_mm)]
        if self.library:
            if classes > 1:
                raise LungdetError("A library's nodules have no class. Leave out --library, or train one class.")
            stamps += allowed_stamps(Path(self.library), held_out)
        self.patients = {identity for stamp in stamps for identity in stamp.patient}
        synthetic = classes == 1  # a drawn nodule has no class
        if stamps or synthetic:
            self.inserter = Inserter(stamps, synthetic=synthetic, nodules=self.nodules)

    def __call__(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.inserter is None:
            return data
        return {**data, **self.on_patch(Patch.from_dict(data)).to_dict()}

    def on_patch(self, patch: Patch) -> Patch:
        """The same as a call, without the conversion to and from MONAI's dictionary."""
        if self.inserter is None:
            return patch
        hu = patch.hu.clone()
        host = Host(hu.numpy(), patch.spacing_mm, patch.resolution_mm, patch.lung_voxels, [*_taken(patch)])
        self.inserter(host, patch.rng)
        return patch.with_hu(hu).with_nodules(np.reshape(host.boxes, (-1, 6)), np.array(host.labels, int))

    def on_block(self, patch: Patch, block: np.ndarray, to_block: np.ndarray) -> Patch:
        """Paste into the block that a blank patch will be cut from, and give the patch the new boxes."""
        if self.inserter is None:
            return patch
        zoom = np.cbrt(abs(np.linalg.det(to_block)))  # so that sizes come out as if pasted into the patch
        lung_voxels, taken = transform_points(patch.lung_voxels, to_block), transform_boxes(_taken(patch), to_block)
        host = Host(block, patch.spacing_mm / zoom, patch.resolution_mm / zoom, lung_voxels, [*taken])
        host.frame = to_block, patch.hu.shape
        self.inserter(host, patch.rng)
        boxes = transform_boxes(np.reshape(host.boxes, (-1, 6)), np.linalg.inv(to_block))
        return patch.with_nodules(boxes, np.array(host.labels, int))


def _taken(patch: Patch) -> np.ndarray:
    return np.vstack([from_corners(patch.boxes.double().numpy()), patch.excluded])
