import gc
import importlib.util
import os

import pytest
import torch

# Triton reads this when it is imported. With a GPU, the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        importlib.import_module("quick_interpreter").install()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk through all that torch and the tests have imported.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def tensor_cores(monkeypatch):
    """Sends even small problems through the tensor cores' form of distances and dot products."""
    monkeypatch.setattr("torchkernels.backends.cuda.launch.MIN_TENSOR_CORE_WORK", 0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param
