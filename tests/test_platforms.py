"""Each fallback for another machine, forced here."""

import copy
import os
import re
import sys
import warnings

import gps
import gpytorch
import processes
import pytest
import structures
import torch
import triton
from catalogue import CASES, device_of
from compile_sweep import GPUS
from narrow_device import narrow_device

import torchkernels as tk
from torchkernels import hardware, memory
from torchkernels.backends import cache, compiled, selection
from torchkernels.backends.cpu import jit as cpu_jit
from torchkernels.backends.cpu import launch as cpu_launch
from torchkernels.backends.cpu import threads
from torchkernels.backends.cuda import jit as cuda_jit
from torchkernels.backends.cuda import launch
from torchkernels.formula.splitting import split
from torchkernels.solvers import costs
from torchkernels.solvers.cholesky import Cholesky
from torchkernels.testing import check_kernel, relative_error

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def battery(name, backend, num_dims=3, dtype=torch.float32, device=None):
    case, device = CASES[name], device or device_of(backend)
    check_kernel(case.make(num_dims), case.reference, num_dims=num_dims, backend=backend, dtype=dtype, device=device)


@pytest.fixture(autouse=True)
def no_memory_of_failures(monkeypatch):
    monkeypatch.setattr(compiled, "_warned", set())
    monkeypatch.setattr(cuda_jit, "_failures", {})


@pytest.fixture
def launched(monkeypatch):
    """The variants that Triton is asked to run."""
    variants, original = [], launch.launch
    monkeypatch.setattr(
        launch, "launch", lambda *args, **options: variants.append(args[1]) or original(*args, **options)
    )
    return variants


def sweep(*arguments):
    script = processes.ROOT / "scripts/compile_sweep.py"
    return processes.finish(processes.start(script, *arguments, TRITON_INTERPRET="0"))


@pytest.mark.parametrize("gpu", GPUS)
def test_a_sample_of_calls_compiles_and_fits(gpu):
    assert sweep("--gpus", gpu, "--sample", 2).count("fits:") == 2


def test_the_sum_that_exceeded_every_gpu_keeps_its_tensor_cores():
    output = sweep("--gpus", "sm_86", "sm_90", "--calls", r"\+RBF 26 float32 parameters 16")
    assert len(re.findall(r"fits: \d+ kernels, [1-9]\d* with tl.dot", output)) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "num_dims"), [("Matern-5/2", 3), ("RBF-Linf", 13), ("Polynomial", 9)])
def test_loops_without_tensor_cores(name, num_dims, dtype, launched, tensor_cores, monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda _: GPUS["sm_75"]._replace(processors=1))
    battery(name, "triton", num_dims, dtype)
    assert launched and not any(re.search(r"tl\.dot|tile_product", cuda_jit.write(variant)) for variant in launched)


def test_loops_without_tensor_cores_on_many_columns_and_skipped_tiles(monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda _: GPUS["sm_75"]._replace(processors=1))
    monkeypatch.setattr("torchkernels.backends.spatial.MIN_SORTED_POINTS", {"cpu": 0, "cuda": 0})
    x, v = (torch.rand(200, width, device=device_of("triton")) for width in (1, 19))
    kernel, results = tk.RBFKernel(lengthscale=0.004).to(x.device), []
    for backend in ("triton", "torch"):
        with tk.settings.backend(backend):
            matrix = kernel(x).evaluate_kernel()
            results.append([product := matrix @ v, gps.gradient((product * v).sum(), kernel)])
            assert (matrix.density() < 1) == (backend == "triton")
    assert max(map(relative_error, *results)) < 1e-4


def test_little_shared_memory(launched, tensor_cores, monkeypatch):
    monkeypatch.setattr(hardware, "gpu", lambda _: hardware.H100._replace(shared_memory=8192, processors=1))
    with warnings.catch_warnings(action="error", category=UserWarning):
        battery("GammaExponential", "triton", 20)
    assert {variant.shape.columns for variant in launched if variant.on_tensor_cores} == {16}


def failing_triton(monkeypatch, error, fails):
    kernel = cuda_jit.kernel

    class Broken:
        def __getitem__(self, grid):
            raise error

    monkeypatch.setattr(cuda_jit, "kernel", lambda variant: Broken() if fails(variant) else kernel(variant))
    monkeypatch.setattr(selection, "choose", lambda *_: launch.TritonTiles)
    monkeypatch.setattr(selection, "is_small", lambda *_: False)


def test_a_plan_that_turns_out_not_to_fit_is_tried_once(launched, tensor_cores, monkeypatch):
    failing_triton(monkeypatch, triton.OutOfResources(2, 1, "shared memory"), lambda variant: variant.on_tensor_cores)
    battery("Matern-5/2", "auto", 8, device=device_of("triton"))
    refused = [variant for variant in launched if variant.on_tensor_cores]
    assert 0 < len(refused) == len(set(refused)) < len(launched)


@pytest.mark.parametrize(
    ("fails", "slower"),
    [(lambda variant: not variant.shape.rows_last, "without tensor cores"), (lambda _: True, "blocked torch")],
    ids=["tl.dot", "everything"],
)
def test_a_failing_triton(fails, slower, monkeypatch):
    failing_triton(monkeypatch, AssertionError("no such instruction"), fails)
    with pytest.warns(UserWarning, match=f"{slower}.*slower.*no such instruction") as caught:
        battery("Matern-5/2", "auto", device=device_of("triton"))
    assert sum(warning.category is UserWarning for warning in caught) == 1


def test_a_failing_llvm(monkeypatch):
    monkeypatch.setattr(cpu_jit, "_attempt", cpu_jit._attempt.__wrapped__)
    monkeypatch.setattr(cpu_jit, "_address", lambda _: 1 / 0)
    monkeypatch.setattr(selection, "is_small", lambda *_: False)
    monkeypatch.setattr("torchkernels.backends.halves.MIN_PAIRS", {"cpu": 0})
    with pytest.warns(UserWarning, match="blocked torch.*ZeroDivisionError") as caught:
        battery("Composite", "auto", device="cpu")
        with gps.iterative():
            assert max(structures.errors(*structures.build("plain", 300)).values()) < 1
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="numba backend cannot run: ZeroDivisionError"):
        battery("RBF", "numba")


def test_without_numba_or_torchs_private_interfaces():
    output = processes.run("""
        import numba.core.codegen, torch
        del numba.core.codegen.JITCPUCodegen
        # torch needs this one itself, so it is missing only while we look.
        active = torch._C._are_functorch_transforms_active
        del torch._C._are_functorch_transforms_active, torch._C._set_tracing_state
        from torchkernels import private
        torch._C._are_functorch_transforms_active = active
        assert private.transforms_active is private._probe_transforms

        import gps, torchkernels as tk
        from torchkernels.testing import relative_error
        model, x = gps.ExactGP(*gps.data(400), tk.MaternKernel()).double().eval(), gps.data(5)[0]
        found = torch.func.jacrev(lambda x: model(x).variance)(x)
        assert relative_error(found, torch.autograd.functional.jacobian(lambda x: model(x).variance, x)) < 1e-6
    """)
    assert output.count("Using blocked torch") == 1


@pytest.mark.parametrize("name", CASES)
def test_the_battery_without_float64(name):
    case, x, v = CASES[name], torch.randn(40, 3) / 2, torch.randn(40, 2)
    kernel = case.make(3)
    wide = copy.deepcopy(kernel).double()
    expected = case.reference(wide, x.double()[:, None], x.double())
    with narrow_device() as device:
        kernel, x = kernel.to(device), x.to(device)
        found = [kernel(x).to_dense(), kernel(x, diag=True), kernel(x[:9], x) @ v.to(device)]
        found.append(gps.gradient(found[-1].sum(), kernel))
        assert all(tensor.device == device for tensor in found)
        found = [tensor.cpu() for tensor in found]
    product = expected[:9] @ v.double()
    errors = list(
        map(relative_error, found, [expected, expected.diagonal(), product, gps.gradient(product.sum(), wide)])
    )
    assert max(errors[:3]) < 1e-5 and errors[3] < 1e-4


@pytest.mark.parametrize(("n", "solver"), [(60, gps.cholesky), (200, gps.iterative)])
@pytest.mark.parametrize("kind", [kind for kind in structures.KINDS if "SKI" not in kind])
def test_models_without_float64(kind, n, solver):
    model, new = structures.build(kind, n, noise_rank=kind == "LCM")
    (loss, wide), (mean, variance) = structures.reference(model), structures.reference(model, new)
    with narrow_device() as device, solver(), gpytorch.settings.num_trace_samples(400):
        value = structures.loss(model.to(device)).sum()
        slopes, posterior = gps.gradient(value, model), model.eval()(new.to(device))
        found = [value, slopes, posterior.mean.flatten(), posterior.variance.flatten(), posterior.rsample()]
        assert all(tensor.device == device for tensor in found)
        value, slopes, found_mean, found_variance, _ = (tensor.cpu() for tensor in found)
    assert abs(value - loss.sum()) < 0.005 and relative_error(slopes, gps.gradient(loss.sum(), wide)) < 0.03
    assert relative_error(found_mean, mean) < 1e-3 and (found_variance / variance - 1).abs().max() < 0.01


@pytest.mark.parametrize("kind", ["plain", "LCM"])
def test_a_fit_and_leave_one_out_without_float64(kind):
    model, _ = structures.build(kind, 60)
    twin = copy.deepcopy(model)
    with narrow_device() as device:
        result, left_out = tk.fit(model.to(device)), tk.leave_one_out(model)
        assert left_out.mean.device == device and all(part.device == device for part in result.standard_errors.values())
        mean = left_out.mean.cpu()
    assert abs(result.loss - tk.fit(twin).loss) < 0.002 and relative_error(mean, tk.leave_one_out(twin).mean) < 0.02


def test_slow_float64_keeps_the_work_in_float32(monkeypatch):
    factorised, factor = [], Cholesky._whitened
    monkeypatch.setattr(Cholesky, "_whitened", lambda *args: factorised.append(1) or factor(*args))
    model, new = structures.build("plain", 6000, d=3, noise=0.1)
    results = {}
    for name in ("sm_90", "sm_75"):
        monkeypatch.setattr(costs, "_own", lambda _, name=name: costs._of_gpu(GPUS[name]))
        factorised.clear()
        results[name] = gps.predict(copy.deepcopy(model), new), bool(factorised)
    assert [result[1] for result in results.values()] == [True, False]
    assert max(map(relative_error, *[result[0] for result in results.values()])) < 2e-3


def test_more_cores_factorise_larger_matrices():
    sizes = [costs._of_cpu(threads).direct_size for threads in (1, 2, 16)]
    assert sizes == [1400, 1400, 2800]


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit(version, tmp_path, monkeypatch):
    files = memory._VERSION_1 if version == 1 else memory._VERSION_2
    pod = tmp_path / ("memory/pod" if version == 1 else "pod")
    (pod / "job").mkdir(parents=True)
    (pod / "job" / files[0]).write_text("max\n" if version == 2 else f"{2**63 - 4096}\n")
    for name, text in zip([*files[:2], "memory.stat"], [2**28, 2**27, f"{files[2]} {2**25}"], strict=True):
        (pod / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text("3:cpu:/\n4:memory:/pod/job\n" if version == 1 else "0::/pod/job\n")
    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_default_budget", memory._default_budget.__wrapped__)
    assert memory.host_memory() == (2**28, 2**27 + 2**25) and memory.budget(torch.device("cpu")) == 2**26
    with pytest.raises(MemoryError, match=r"0\.2 GiB free"):
        tk.RBFKernel()(torch.rand(8000, 2)).to_dense()
    battery("RBF", "numba")
    monkeypatch.setattr(Cholesky, "_attempt", lambda *_: pytest.fail("beyond the budget"))
    with gps.cholesky():
        assert max(structures.errors(*structures.build("plain", 1600)).values()) < 1


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(cpu_launch, "_WORK_PER_THREAD", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_without_libgomp(three_threads, monkeypatch):
    x = torch.rand(700, 3)
    expected = tk.RBFKernel()(x) @ x
    monkeypatch.setattr(threads, "openmp_parallel", lambda: None)
    battery("Composite", "numba")
    assert torch.equal(tk.RBFKernel()(x) @ x, expected) and threads._pool(os.getpid())._threads


@needs_linux
def test_torchs_threads_stay_alive():
    processes.run("""
        import os, torch, torchkernels as tk

        torch.set_num_threads(16)
        x, large, seen = torch.rand(800, 3), torch.rand(10**6), []
        for _ in range(10):
            large.exp()
            tk.RBFKernel()(x) @ x
            seen.append(set(os.listdir("/proc/self/task")))
        assert len(seen[0]) >= 16 and set.union(*seen) == seen[0]
    """)


def test_the_cache_key_follows_the_compilers_options(monkeypatch):
    before = cpu_jit._compiler()
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 77)
    assert cpu_jit._compiler() == before
    monkeypatch.setattr("numba.config.OPT", 0)
    assert cpu_jit._compiler() != before


def test_a_cache_that_others_can_write_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKERNELS_CACHE", str(tmp_path))
    assert [cache.cached("key", lambda text=text: text) for text in (b"first", b"second")] == [b"first"] * 2
    next(tmp_path.iterdir()).chmod(0o666)
    assert cache.cached("key", lambda: b"rebuilt") == b"rebuilt"
    tmp_path.chmod(0o777)
    with pytest.warns(UserWarning, match="Others can write"):
        assert cache.cached("key", lambda: b"not cached") == b"not cached"


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("combine", [tk.AdditiveKernel, tk.ProductKernel])
def test_long_formulas_run_in_pieces(combine, backend, monkeypatch):
    monkeypatch.setattr("torchkernels.formula.splitting.MAX_TERMS", 3)
    monkeypatch.setattr("torchkernels.formula.splitting._TERMS_PER_PIECE", 2)
    parts = [
        tk.ScaleKernel(tk.RBFKernel(active_dims=[0], lengthscale=3)),
        tk.MaternKernel(1.2, learn_nu=True, lengthscale=3),
        tk.ExponentialKernel(norm=5, lengthscale=3),
        tk.ScaleKernel(tk.RQKernel(active_dims=[1, 2])),
    ]
    kernel = tk.ScaleKernel(combine(*parts))
    try:
        assert len(split(kernel(torch.rand(2, 3)).evaluate_kernel().formula).pieces) == 3
        check_kernel(kernel, backend=backend, device=device_of(backend))
    finally:
        split.cache_clear()


def test_compiled_code_does_not_grow_with_the_terms():
    x, before = torch.rand(300, 200), cpu_jit._attempt.cache_info().misses
    kernel = tk.AdditiveKernel(*[tk.ScaleKernel(tk.RBFKernel(active_dims=[axis])) for axis in range(200)])
    expected = (-((x[:, None] - x) / kernel.kernels[0].base_kernel.lengthscale).square() / 2).exp().sum(-1)
    assert relative_error(kernel(x) @ x[:, :2], expected * kernel.kernels[0].outputscale @ x[:, :2]) < 1e-5
    assert cpu_jit._attempt.cache_info().misses - before <= 2
