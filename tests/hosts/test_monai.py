import json
import shutil

import monai.bundle
import onnxruntime
import pytest
import torch
from monai.fl.client import MonaiAlgo
from monai.fl.utils.constants import ExtraItems, ModelType
from monai.fl.utils.exchange_object import ExchangeObject

from lungdet.detector.weights import load_network
from tests.running import SHIPPED, identical, read_json


@pytest.fixture(params=["compact", "resnet50"])
def weights(request, bundle, zoo_weights):
    """The bundle's model.pt, of each architecture in turn."""
    if request.param == "resnet50":
        shutil.copy(zoo_weights, bundle / "models/model.pt")
    return bundle / "models/model.pt"


def files(bundle):
    return {"meta_file": str(bundle / "configs/metadata.json"), "config_file": str(bundle / "configs/inference.json")}


@pytest.mark.parametrize(("kind", "config"), [("train", "train.json"), ("infer", "inference.json")])
def test_no_required_property_is_missing(bundle, kind, config):
    workflow = monai.bundle.ConfigWorkflow(str(bundle / "configs" / config), workflow_type=kind)
    workflow.initialize()
    assert workflow.check_properties() == []


def test_load_gives_the_network_with_all_its_weights(bundle, weights):
    network = monai.bundle.load(bundle.name, bundle_dir=bundle.parent, device="cpu")
    assert identical(network.state_dict(), load_network(weights).state_dict())


def test_the_metadata_describes_the_networks_input_and_output(bundle, weights):
    keys = {"net_id": "network_def", "device": "cpu", "n": 2, "bundle_root": str(bundle), **files(bundle)}
    monai.bundle.verify_net_in_out(**keys)
    with pytest.raises(ValueError, match="channel"):
        monai.bundle.verify_net_in_out(**keys, **{"_meta_#network_data_format#outputs#pred#num_channels": 20})


def test_the_metadata_follows_monais_schema(bundle, real_data, tmp_path):
    schema = shutil.copy(real_data / "meta_schema_20240725.json", tmp_path)
    monai.bundle.verify_metadata(files(bundle)["meta_file"], schema)
    with pytest.raises(ValueError, match="2 is not of type 'string'"):
        (tmp_path / "bad.json").write_text(json.dumps(read_json(bundle / "configs/metadata.json") | {"version": 2}))
        monai.bundle.verify_metadata(str(tmp_path / "bad.json"), schema)


def test_torchscript_gives_the_eager_output(bundle, weights):
    path, images = bundle / "models/model.ts", torch.rand(1, 1, 48, 32, 16)
    monai.bundle.ckpt_export("network_def", str(path), str(weights), bundle_root=str(bundle), **files(bundle))
    torch.testing.assert_close(torch.jit.load(path)(images), load_network(weights).eval()(images), atol=1e-4, rtol=1e-4)


def test_onnx_gives_the_eager_output(bundle, weights):
    path, images = bundle / "models/model.onnx", torch.rand(1, 1, 48, 32, 16)
    keys = {"input_shape": list(images.shape), "bundle_root": str(bundle), "use_trace": True, **files(bundle)}
    monai.bundle.onnx_export("network_def", str(path), str(weights), **keys)
    session = onnxruntime.InferenceSession(path)
    (output,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), load_network(weights).eval()(images), atol=1e-3, rtol=1e-4)


def test_two_rounds_of_federated_training(bundle, tiny):
    keys = {name: value for name, value in tiny.items() if name not in ("bundle_root", "epochs")}
    client = MonaiAlgo(str(bundle), train_kwargs=keys | {"learning_rate": 1e-5}, eval_kwargs=dict(keys))
    client.initialize({ExtraItems.CLIENT_NAME: "site"})
    shared = dict(load_network(SHIPPED).state_dict())
    for _ in range(2):
        client.train(ExchangeObject(weights=shared))
        reply = client.get_weights()
        assert reply.statistics["num_executed_iterations"] == 4
        assert 0 < reply.weights["classification_head.cls_logits.weight"].abs().max() < 1e-3
        shared = {name: value + reply.weights[name] for name, value in shared.items()}
    assert client.evaluate(ExchangeObject(weights=shared)).metrics["cpm"] > 0.3
    best = client.get_weights({ExtraItems.MODEL_TYPE: ModelType.BEST_MODEL}).weights
    name = "feature_extractor.body.fine.0.0.weight"
    torch.testing.assert_close(best[name], shared[name], atol=1e-3, rtol=0)
    client.finalize()
