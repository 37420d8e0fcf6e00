from dataclasses import replace

from lungdet.preprocess.resampling import sample
from lungdet.training.augment.patches import frame_patch


def cut_patch(*arguments):
    """The patch that `frame_patch` places, with its voxels."""
    patch, values, to_values = frame_patch(*arguments)
    hu, valid = sample(values, to_values, patch.hu.shape)
    return replace(patch, hu=hu, valid=valid)
