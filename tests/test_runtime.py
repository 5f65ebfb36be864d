"""Compilation, caches, memory, threads and processes."""

import _thread
import gc
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gps
import processes
import pytest
import torch
from catalogue import BACKENDS, CASES, device_of

import torchkernels as tk
from torchkernels.backends.cpu import jit as cpu_jit
from torchkernels.backends.cuda import jit as cuda_jit
from torchkernels.testing import relative_error

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRODUCT = """
import torch, torchkernels as tk
x = torch.rand(2000, 3, device="{device}")
kernel = tk.RBFKernel(lengthscale=1).to(x.device)
assert torch.allclose(kernel(x) @ x, (-torch.cdist(x, x).square() / 2).exp() @ x, rtol=1e-4)
"""


def test_importing_changes_nothing_and_small_problems_compile_nothing():
    processes.run("""
        import sys, warnings, gpytorch, linear_operator, torch

        def state():
            classes = [gpytorch.kernels.Kernel, gpytorch.models.ExactGP, linear_operator.LinearOperator, torch.Tensor]
            flags = gpytorch.settings.max_cholesky_size.value(), torch.get_num_threads(), torch.get_default_dtype()
            stream = torch.get_rng_state().tolist()
            return [dict(vars(owner)) for owner in classes], flags, list(warnings.filters), stream

        before = state()
        import gps, torchkernels as tk
        assert state() == before
        gps.loss(gps.ExactGP(*gps.data(200), tk.MaternKernel(learn_nu=True)).double()).backward()
        assert state() != before
        assert not {"numba", "llvmlite", "triton"} & set(sys.modules)
    """)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_training_never_recompiles(backend):
    kernel = tk.ScaleKernel(tk.MaternKernel(1.1, learn_nu=True, ard_num_dims=2)).to(device_of(backend))
    optimiser, counts = torch.optim.SGD(kernel.parameters(), 1e-3), []
    for batch, n in [((), 70), ((), 129), ((2,), 96)]:
        x = torch.rand(*batch, n, 2, device=device_of(backend))
        with tk.settings.backend(backend):
            (kernel(x) @ x).sum().backward()
        optimiser.step()
        counts.append((cpu_jit._attempt.cache_info().misses, cuda_jit.kernel.cache_info().misses))
    assert len(set(counts)) == 1


def test_the_disk_cache_is_shared_and_survives_damage(tmp_path, device):
    code, folders = (
        PRODUCT.format(device=device),
        {"TORCHKERNELS_CACHE": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)},
    )
    for process in [processes.start("-c", code, **folders) for _ in range(3)]:
        processes.finish(process)
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    processes.run(code, **folders)
    assert stored
    assert stored == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    # Loading half of one of Triton's shared libraries ends the process, which nothing can catch.
    for path in (path for path in stored if path.suffix != ".so"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    processes.run(code, **folders)
    # Under a file, nobody can write, not even root.
    processes.run(code, **dict.fromkeys(folders, str(next(iter(stored)) / "cache")))


@needs_linux
def test_forty_thousand_points_and_a_wide_sum_fit_in_memory():
    output = processes.run("""
        import gps, psutil, torch, torchkernels as tk

        def growth():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 - at_start

        at_start = psutil.Process().memory_info().rss
        x, v = torch.randn(40_000, 8, requires_grad=True), torch.randn(40_000, 11, requires_grad=True)
        (tk.MaternKernel(ard_num_dims=8)(x) @ v).square().sum().backward()
        x = torch.randn(13_500, 26)
        (tk.AdditiveKernel(*[tk.RBFKernel(active_dims=[axis]) for axis in range(26)])(x) @ x[:, :1]).sum().backward()
        with tk.settings.backend("torch"):
            (tk.RBFKernel()(x[:, :2]) @ x).sum().backward()
        gps.predict(gps.ExactGP(*gps.data(20), tk.RBFKernel()).double(), torch.rand(65_536, 2).double())
        print("growth", growth())
    """)
    # The smallest of these matrices would take 695 MiB.
    assert int(re.search(r"growth (\d+)", output)[1]) < 400 * 2**20


def peak_allocation(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
        .cumsum(0)
        .max()
        .item()
    )


@pytest.mark.parametrize("kind", ["composite", "multitask", "deep"])
def test_a_training_step_takes_linear_memory(kind, monkeypatch):
    from test_models import EXACT

    # Dense matrices come from NumPy, which torch's profiler would not see.
    monkeypatch.setattr("torchkernels.memory.empty_on_cpu", lambda shape, dtype: torch.empty(shape, dtype=dtype))
    sizes = (6000, 18_000) if kind == "multitask" else (3000, 9000)
    models = [EXACT[kind](tk, *gps.data(n, dtype=torch.float32)) for n in sizes]
    small, large = (peak_allocation(lambda model=model: gps.loss(model).backward()) for model in models)
    assert large < 5.3 * small  # The preconditioner's rank grows with √n, until it meets the budget.
    assert large < 9000**2 * 4 / 2


def test_memory_does_not_grow_over_a_thousand_steps():
    model = gps.ExactGP(*gps.data(30, dtype=torch.float32), tk.ScaleKernel(tk.MaternKernel() * tk.PeriodicKernel()))
    optimiser, counts = torch.optim.Adam(model.parameters(), 1e-3), []
    with tk.settings.backend("numba"):
        for step in range(1001):
            optimiser.zero_grad()
            gps.loss(model).backward()
            optimiser.step()
            if step in (50, 1000):
                gc.collect()
                counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 100


def test_the_same_seed_gives_the_same_bits(device):
    def run():
        torch.manual_seed(1)
        model = gps.ExactGP(*gps.data(5000, dtype=torch.float32, device=device), tk.MaternKernel(lengthscale=0.02)).to(
            device
        )
        model.likelihood.noise = 0.01
        value = gps.loss(model)
        return value, gps.gradient(value, model), *gps.predict(model, torch.rand(5, 2).to(device))

    assert all(map(torch.equal, run(), run()))


def test_results_do_not_depend_on_the_number_of_threads():
    x, threads, results = torch.randn(3001, 4), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(tk.RBFKernel()(x) @ x)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_calls_from_several_threads(device):
    kernel, x = CASES["Composite"].make(4).to(device), torch.randn(8, 1500, 4, device=device)

    def work(points):
        return gps.gradient((kernel(points) @ points).sum(), kernel)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(work, x)), map(work, x)))


@needs_linux
def test_forked_workers():
    processes.run("""
        import torch, torchkernels as tk

        torch.set_num_threads(2)
        x = torch.randn(1000, 3)
        expected = (tk.RBFKernel()(x) @ x).detach()

        def work(_):
            torch.set_num_threads(2)
            # The second kernel is first compiled in the child.
            return [(k(x) @ x).detach() for k in (tk.RBFKernel(), tk.ScaleKernel(tk.RBFKernel(), outputscale=1))]

        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        loader = torch.utils.data.DataLoader(range(4), None, collate_fn=work, **options)
        assert sum(torch.allclose(product, expected, atol=1e-4) for pair in loader for product in pair) == 8
    """)


def test_inside_torch_compile(device):
    kernel, x = CASES["Composite"].make(3).to(device), torch.randn(1700, 3, device=device)
    model = gps.ExactGP(x[:300], x[:300, 0], kernel).to(device)

    def function(x):
        return (
            (kernel(2 * x) @ x).sum() + kernel(x[:50]).to_dense().sum() + kernel(x, diag=True).sum() + gps.loss(model)
        )

    actual, expected = torch.compile(function, backend="aot_eager")(x), function(x)
    assert relative_error(actual, expected) < 1e-6
    assert relative_error(gps.gradient(actual, kernel), gps.gradient(expected, kernel)) < 1e-5


def test_inference_mode_leaves_nothing_that_spoils_training():
    kernel, x = tk.ScaleKernel(tk.MaternKernel(0.77)), torch.randn(400, 2)
    with torch.inference_mode():
        expected = [kernel(x[:n].clone()) @ x[:n] for n in (20, 400)]
    for values in expected:
        product = kernel(x[: len(values)]) @ x[: len(values)]
        assert torch.equal(product, values)
        assert gps.gradient(product.sum(), kernel).isfinite().all()


def test_an_interrupt_stops_a_long_product():
    x = torch.randn(1_000_000, 8)  # The whole product takes minutes.
    timer, started = threading.Timer(1.5, _thread.interrupt_main), time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        tk.CauchyKernel()(x) @ x
    assert time.monotonic() - started < 20


@needs_cuda
def test_a_non_default_stream():
    kernel, x = CASES["Matern-5/2"].make(8).cuda(), torch.randn(20_000, 8, device="cuda")
    expected, stream = kernel(2 * x) @ x, torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        actual = kernel(2 * x) @ x
    stream.synchronize()
    assert torch.equal(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu():
    kernel, x = CASES["Matern-5/2"].make(8), torch.randn(5000, 8)
    expected = kernel(x) @ x
    assert relative_error(kernel.to("cuda:1")(x.to("cuda:1")) @ x.to("cuda:1"), expected) < 1e-5


@needs_cuda
def test_without_a_c_compiler_cuda_runs_on_blocked_torch(tmp_path):
    output = processes.run(PRODUCT.format(device="cuda"), CC="/nonexistent", TRITON_CACHE_DIR=str(tmp_path))
    assert output.count("Using blocked torch") == 1
