"""The peer: stock MONAI parts in the settings of the model zoo's lung_nodule_ct_detection. It uses none of lungdet.

python -m benchmarks.stock WEIGHTS SCAN [--device cuda]
"""

import json

import fire
import torch
from monai import transforms as image
from monai.apps.detection.networks.retinanet_detector import RetinaNetDetector
from monai.apps.detection.networks.retinanet_network import RetinaNet, resnet_fpn_feature_extractor
from monai.apps.detection.transforms import dictionary as box
from monai.apps.detection.utils.anchor_utils import AnchorGeneratorWithAnchorShape
from monai.networks.nets import resnet50

SPACING_MM = (0.703125, 0.703125, 1.25)


class UnshiftedAnchors(AnchorGeneratorWithAnchorShape):
    """Takes back the half stride that MONAI 1.6 adds, which the zoo's weights were trained without."""

    def grid_anchors(self, grid_sizes, strides):
        levels = zip(super().grid_anchors(grid_sizes, strides), strides, strict=True)
        return [anchors - (torch.stack(stride) // 2).repeat(2) for anchors, stride in levels]


def zoo_network():
    backbone = resnet50(spatial_dims=3, n_input_channels=1, conv1_t_stride=[2, 2, 1], conv1_t_size=[7, 7, 7])
    return RetinaNet(3, 1, 3, resnet_fpn_feature_extractor(backbone, 3, False, [1, 2], None), [16, 16, 8])


def seeded_zoo_network(bias=-4.0):
    """Stands in for the published weights. A higher `bias` lets more anchors pass the score threshold."""
    torch.manual_seed(0)
    network = zoo_network()
    with torch.no_grad():
        for _ in range(3):  # so that BatchNorm has something to fold
            network(torch.rand(1, 1, 32, 32, 16))
        network.classification_head.cls_logits.bias.fill_(bias)
    return network.eval()


def zoo_detector(network, window=(512, 512, 192), shifted=False):
    anchors = AnchorGeneratorWithAnchorShape if shifted else UnshiftedAnchors
    detector = RetinaNetDetector(network, anchors([1, 2, 4], [[6, 8, 4], [8, 6, 5], [10, 10, 6]]))
    detector.set_target_keys("box", "label")
    detector.set_atss_matcher(num_candidates=4, center_in_gt=False)
    detector.set_hard_negative_sampler(batch_size_per_image=64, positive_fraction=0.3, pool_size=20, min_neg=16)
    detector.set_box_selector_parameters(0.02, 1000, 0.22, 300)
    detector.set_sliding_window_inferer(window, overlap=0.25, mode="constant", device="cpu")
    return detector


def loading(resample):
    return [
        image.LoadImaged("image", ensure_channel_first=True),
        image.Orientationd("image", "RAS", labels=None),
        *([image.Spacingd("image", SPACING_MM)] if resample else []),
        image.ScaleIntensityRanged("image", -1024.0, 300.0, 0.0, 1.0, clip=True),
    ]


def detect(detector, path, device="cpu"):
    """Boxes as centre and size in LPS mm, and their scores."""
    scan = image.Compose(loading(resample=True))({"image": str(path)})["image"]
    windowed = scan.numel() >= torch.tensor(detector.inferer.roi_size).prod()
    with torch.no_grad(), torch.autocast("cuda", enabled=device != "cpu"):
        (found,) = detector.eval()([scan.to(device)], use_inferer=bool(windowed))
    found = image.Compose(
        [
            box.ClipBoxToImaged("box", ["label", "label_scores"], "image", remove_empty=True),
            box.AffineBoxToWorldCoordinated("box", "image", affine_lps_to_ras=True),
            box.ConvertBoxModed("box", src_mode="xyzxyz", dst_mode="cccwhd"),
        ]
    )({**found, "image": scan})
    return found["box"].tolist(), found["label_scores"].tolist()


def patches(size=(192, 192, 80), count=4):
    """From a data list's entry, whose scan is resampled already, to a list of augmented patches."""
    boxes = {"image_keys": "image", "box_keys": "box", "box_ref_image_keys": "image"}
    return image.Compose(
        [
            *loading(resample=False),
            image.EnsureTyped(["box", "label"], dtype=[torch.float32, torch.long]),
            box.ConvertBoxToStandardModed("box", "cccwhd"),
            box.AffineBoxToImageCoordinated("box", "image", affine_lps_to_ras=True),
            box.RandCropBoxByPosNegLabeld("image", "box", "label", size, num_samples=count, whole_box=True),
            box.RandZoomBoxd(**boxes, prob=0.2, min_zoom=0.7, max_zoom=1.4, padding_mode="constant"),
            box.ClipBoxToImaged("box", "label", "image", remove_empty=True),
            *(box.RandFlipBoxd(**boxes, prob=0.5, spatial_axis=axis) for axis in range(3)),
            box.RandRotateBox90d(**boxes, prob=0.75),
            box.BoxToMaskd("box", "mask", "label", "image", min_fg_label=0, ellipse_mask=True),
            image.RandRotated(["image", "mask"], *[0.5236] * 3, prob=0.2, mode="nearest", padding_mode="zeros"),
            box.MaskToBoxd("box", "mask", "label", min_fg_label=0),
            image.RandGaussianNoised("image", prob=0.1),
            image.RandGaussianSmoothd("image", *[(0.5, 1.0)] * 3, prob=0.1),
            image.RandScaleIntensityd("image", 0.25, prob=0.15),
            image.RandShiftIntensityd("image", 0.1, prob=0.15),
            image.RandAdjustContrastd("image", prob=0.3, gamma=(0.7, 1.5)),
        ]
    )


def main(weights, scan, device="cpu"):
    network = zoo_network()
    network.load_state_dict(torch.load(weights, weights_only=True))
    print(json.dumps(detect(zoo_detector(network.to(device)), scan, device)))


if __name__ == "__main__":
    fire.Fire(main)
