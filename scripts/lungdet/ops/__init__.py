"""Box operations. A box is given by its corners (x1, y1, z1, x2, y2, z2) in voxels.

Each op runs a Triton kernel on CUDA tensors and torch (with some NumPy) elsewhere, with the same results.
`box_iou` and `nms` are public; the others are internal to the detector.
"""

from lungdet.ops.anchors import AnchorGrid, decode_boxes, encode_boxes
from lungdet.ops.atss import atss_assign
from lungdet.ops.overlap import box_iou, giou_loss
from lungdet.ops.selection import Selection, select_boxes
from lungdet.ops.suppression import nms

__all__ = [
    "AnchorGrid",
    "Selection",
    "atss_assign",
    "box_iou",
    "decode_boxes",
    "encode_boxes",
    "giou_loss",
    "nms",
    "select_boxes",
]
