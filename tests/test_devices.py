import pytest
import torch

from lungdet import devices
from lungdet.errors import LungdetError


@pytest.fixture(autouse=True)
def no_earlier_warning():
    devices._warn_once.cache_clear()


def pretend(monkeypatch, capabilities, built=()):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [([(6, 1)], "cpu"), ([(7, 0)], "cpu"), ([(8, 9)], "cuda:0"), ([(13, 0)], "cuda:0"), ([(6, 1), (9, 0)], "cuda:1")],
)
def test_auto_takes_only_a_gpu_that_torch_has_code_for(monkeypatch, caplog, capabilities, expected):
    pretend(monkeypatch, capabilities, ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"])
    assert devices.choose_device() == devices.choose_device() == torch.device(expected)
    assert caplog.text.count("was built for 7.5, 8.6, 9.0, 12.0") == (expected == "cpu")
    if expected != "cuda:0":
        with pytest.raises(LungdetError, match="cuda:0 has compute capability"):
            devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("cuda", "visible", "cause"), [(None, "0", "built without CUDA"), ("13.0", "", "hides it"), ("13.0", "0", "driver")]
)
def test_a_gpu_that_torch_cannot_see_is_reported(monkeypatch, caplog, cuda, visible, cause):
    pretend(monkeypatch, [])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for present in (False, True):
        monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda present=present: present)
        assert devices.choose_device().type == "cpu"
        assert (cause in caplog.text) == present
    with pytest.raises(LungdetError, match=cause):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError(), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("GET was unable to find an engine to execute this computation"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (LungdetError("out of memory.nii cannot be read"), False),
    ],
)
def test_every_form_of_running_out_of_memory_is_recognised_also_when_wrapped(error, expected):
    wrapped = RuntimeError("applying transform")
    wrapped.__cause__ = error
    assert devices.is_out_of_memory(error) == devices.is_out_of_memory(wrapped) == expected


def test_tf32_is_off_only_while_a_network_runs_on_a_gpu():
    with devices.autocast(torch.device("cuda", 0), "fp32"):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
