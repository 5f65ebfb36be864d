import pytest
import torch
from catalogue import BACKENDS, CASES, OTHER_CASES, device_of

import torchkernels as tk
from torchkernels.backends.blocked import BlockedTiles
from torchkernels.testing import check_kernel

DTYPES = [torch.float32, torch.float64]
ALL_CASES = CASES | OTHER_CASES


def check(name, backend, dtype, num_dims=3, **options):
    case = ALL_CASES[name]
    domain = {"num_dims": num_dims} | (case.domain or {})
    kernel = case.make(domain["num_dims"], **options)
    if "batch_shape" in options:
        for raw in kernel.parameters():
            raw.data += 0.1 * torch.rand_like(raw)
    # The contract allows general-order Matérn 1e-9, and 1e-6 for its derivative in the order.
    learns_order = any(name.endswith("raw_nu") for name, _ in kernel.named_parameters())
    tolerances = (1e-9, 1e-6 if learns_order else 1e-9) if case.tabulated and dtype == torch.float64 else None
    check_kernel(
        kernel,
        case.reference,
        backend=backend,
        dtype=dtype,
        device=device_of(backend),
        tolerances=tolerances,
        **domain,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "backend"),
    # Triton's interpreter takes a minute over these derivatives. test_gradient_kernel.py gives it fewer points.
    [
        (name, backend)
        for name in ALL_CASES
        for backend in BACKENDS
        if (name, backend) != ("Gradient", "triton") or torch.cuda.is_available()
    ],
)
def test_contract(name, backend, dtype):
    check(name, backend, dtype)


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize("name", ALL_CASES)
def test_batched_parameters(name, backend):
    check(name, backend, torch.float32, batch_shape=torch.Size([2]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "num_dims"),
    [
        ("Matern-5/2", 8),
        ("GammaExponential", 20),
        ("Polynomial", 9),
        ("Composite", 7),
        ("Periodic", 5),
        ("RBF", 70),
        ("Exponentiated", 70),
    ],
)
def test_tensor_cores(name, num_dims, dtype, tensor_cores):
    check(name, "triton", dtype, num_dims, batch_shape=torch.Size([2]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "num_dims"),
    [
        ("Laplacian", 14),
        ("RBF-Linf", 13),
        ("user-axes", 13),
        ("Wavelet", 25),
        ("dynaml.Periodic", 1),
        ("Cosine", 1),
    ],
)
def test_other_dimensions(name, num_dims, backend):
    check(name, backend, torch.float32, num_dims)


def test_a_spectral_mixture_too_long_for_one_pass():
    check("SpectralMixture", "numba", torch.float32, 12)


def test_catalogue_covers_every_exported_kernel():
    covered = {type(module) for case in ALL_CASES.values() for module in case.make(3).modules()}
    exported = {
        getattr(module, name)
        for module in (tk, tk.dynaml, tk.mlkernels)
        for name in module.__all__
        if name.endswith("Kernel")
    }
    # The first has tests of its own, since it is a model as much as a kernel.
    assert exported - covered == {
        tk.InducingPointKernel,
        tk.DistanceKernel,
        tk.DotProductKernel,
        tk.AxisProductKernel,
        tk.FormulaKernel,
    }


@pytest.mark.parametrize("name", ["Matern-5/2", "Composite", "Polynomial"])
def test_the_torch_backend_goes_through_several_blocks(name, monkeypatch):
    """It is the GPU's fallback, and the battery is too small to be cut into blocks otherwise."""
    counts, blocks = [], BlockedTiles._blocks
    monkeypatch.setattr("torchkernels.backends.blocked.block_elements", lambda _: 4000)
    monkeypatch.setattr(BlockedTiles, "_blocks", lambda tiles: counts.append(len([*blocks(tiles)])) or blocks(tiles))
    check(name, "torch", torch.float32, batch_shape=torch.Size([2]))
    assert min(counts) > 2


def test_battery_notices_a_wrong_formula():
    with pytest.raises(AssertionError, match="off by"):
        check_kernel(tk.MaternKernel(1.5), CASES["RBF"].reference)
