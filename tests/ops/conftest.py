import pytest
import torch

from tests.ops.backends import Interpreter, on_cuda, on_torch


@pytest.fixture(scope="session")
def interpreter():
    interpreter = Interpreter()
    yield interpreter
    interpreter.pool.shutdown()


@pytest.fixture(scope="session", params=["torch", "interpreter", *["cuda"] * torch.cuda.is_available()])
def run(request):
    """`run(op, *args, **kwargs)` calls an op on each back end in turn."""
    if request.param == "interpreter":
        return request.getfixturevalue("interpreter")
    return {"torch": on_torch, "cuda": on_cuda}[request.param]
