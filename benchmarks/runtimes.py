"""The shipped detector in ONNX Runtime and OpenVINO, which lungdet does not use. Prints a Markdown table.

    pip install --no-deps openvino
    python -m benchmarks.runtimes ../shared/data

Times are CPU seconds on one thread, for LIDC-IDRI-0001. Their int8 is calibrated on three training scans.
"""

import tarfile
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import fire
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime.quantization import QuantType, quantize_static

from benchmarks.cohort import packed_series
from benchmarks.speed import SHIPPED, prepared, seconds
from lungdet.anatomy.reading import read_scan
from lungdet.api import load_image
from lungdet.detector.cpu.compact import SlabbedCompact
from lungdet.detector.cpu.int8 import Int8Compact
from lungdet.detector.network import inference_copy
from lungdet.devices import autocast, has_native_bf16
from lungdet.labels.study import load_study

CPU = torch.device("cpu")


def network_and_images(scan):
    network, image = prepared(SHIPPED, scan, CPU)
    x, y, z = (side // 8 * 8 for side in image.shape)
    return network, image[None, None, :x, :y, :z].contiguous()


def export(network, data, folder):
    """The ONNX files in fp32 and int8. The first layer and the heads stay in floating point."""
    exact, int8, sides = folder / "fp32.onnx", folder / "int8.onnx", {"images": {2: "x", 3: "y", 4: "z"}}
    example = (torch.rand(1, 1, 32, 32, 32),)
    torch.onnx.export(network, example, exact, input_names=["images"], dynamic_axes=sides, dynamo=False)
    cases = load_study(data_list=data / "scans/datalist.json").training[:3]
    inputs = ({"images": network_and_images(read_scan(case.source))[1][:, :, :128].numpy()} for case in cases)
    quantize_static(
        exact,
        int8,
        SimpleNamespace(get_next=partial(next, inputs, None)),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        op_types_to_quantize=["Conv"],
        nodes_to_exclude=float_nodes(exact),
    )
    return exact, int8


def float_nodes(file):
    first, *others = (node.name for node in onnx.load(file).graph.node if node.op_type == "Conv")
    return [first, *(name for name in others if "_head" in name)]


def in_onnx_runtime(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def in_openvino(file, precision):
    core = openvino.Core()

    @cache
    def compiled(shape):
        model = core.read_model(file)
        model.reshape(list(shape))
        return core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision})

    return lambda images: torch.from_numpy(compiled(images.shape)(images.contiguous().numpy())[0])


def in_torch(network, precision):
    return autocast(CPU, precision)(lambda images: network(images))


@torch.no_grad()
def main(data):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, tarfile.open(packed_series(data)) as archive:
        archive.extractall(Path(name, "dicom"), filter="data")
        network, images = network_and_images(load_image(Path(name, "dicom"))[1])
        plain, ours = inference_copy(network), SlabbedCompact(inference_copy(network))
        exact, int8 = export(plain, Path(data), Path(name))
        ways = {
            "Torch's convolutions, fp32": plain,
            "As it runs, fp32": ours,
            "As it runs, int8": Int8Compact(ours.network),
            "ONNX Runtime, fp32": in_onnx_runtime(exact),
            "ONNX Runtime, int8": in_onnx_runtime(int8),
            "OpenVINO, fp32": in_openvino(exact, "f32"),
            "OpenVINO, int8": in_openvino(int8, "f32"),
        }
        if has_native_bf16(CPU):
            ways |= {"As it runs, bf16": in_torch(ours, "bf16"), "OpenVINO, bf16": in_openvino(exact, "bf16")}
        reference = plain(images)[0, :3].sigmoid()
        print("| The detector's network | Seconds | Largest change of a score |\n|---|---|---|")
        for way, run in ways.items():
            change = (run(images)[0, :3].float().sigmoid() - reference).abs().max()
            print(f"| {way} | {min(seconds(run, images) for _ in range(2)):.2f} | {change:.1g} |", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
