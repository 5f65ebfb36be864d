"""The GPU's forms of conjugate gradients: fused updates, and iterations replayed from a recording."""

import contextlib
import warnings
from unittest import mock

import processes
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchkernels as tk
from torchkernels.backends import compiled
from torchkernels.solvers import conjugate_gradients as iteration
from torchkernels.solvers import replay
from torchkernels.solvers.accuracy import Goal
from torchkernels.solvers.iterative import Iterative
from torchkernels.solvers.recurrence import FusedRecurrence, Recurrence

pytest.importorskip("triton")
LAUNCH = "torchkernels.backends.cuda.jit.with_working_cache"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def solved(batch_shape, rows, columns):
    """A matrix with three eigenvalues takes three iterations."""
    diagonal = torch.randint(1, 4, (*batch_shape, rows, 1), device=DEVICE).double()
    rhs = torch.randn(*batch_shape, columns, rows, dtype=torch.float64, device=DEVICE).mT
    rhs[..., -1] *= columns == 1
    states = [kind(diagonal.mul, lambda vectors: vectors / 2, rhs) for kind in (FusedRecurrence, Recurrence)]
    for _ in range(3):
        for state in states:
            state.advance()
        torch.testing.assert_close(states[0].numbers, states[1].numbers, rtol=1e-10, atol=1e-20)
    torch.testing.assert_close(states[0].solution, rhs / diagonal, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(states[0].energy, (rhs.square() / diagonal).sum(-2))


@pytest.mark.parametrize(("batch_shape", "rows", "columns"), [((), 30, 1), ((2,), 150, 19)])
def test_fused_updates_solve(batch_shape, rows, columns, monkeypatch):
    monkeypatch.setattr("torchkernels.backends.cuda.updates.MAX_PARTS", 2)
    with tk.settings.backend("triton"):
        solved(batch_shape, rows, columns)


def test_torch_takes_over_from_a_failing_compiler(monkeypatch):
    monkeypatch.setattr("torchkernels.backends.cuda.updates.turn", None)
    monkeypatch.setattr(FusedRecurrence, "is_broken", False)
    monkeypatch.setattr(compiled, "_warned", set())
    with pytest.warns(UserWarning, match="triton backend failed"):
        solved((), 30, 2)


def test_fused_updates_compile():
    code = """
import os; os.environ.pop("TRITON_INTERPRET", None)
import torch, compile_sweep
from torchkernels.backends.cuda import updates
from torchkernels.solvers.recurrence import FusedRecurrence

kernels = {name: getattr(updates, name) for name in ("inner_products", "descend", "turn")}
for gpu in ("sm_80", "sm_90"):
    binaries = []
    vars(updates).update({name: compile_sweep.Compiling(kernel, gpu, binaries) for name, kernel in kernels.items()})
    FusedRecurrence(torch.clone, torch.clone, torch.ones(9, 2, dtype=torch.float64)).advance()
    assert len(binaries) == 4 and not any(map(compile_sweep.spilled_bytes, binaries))
"""
    processes.run(code, cwd=processes.ROOT / "scripts")


class EmulatedGraph(TorchDispatchMode):
    """As in a CUDA graph, recording changes no tensor, a read is an error, and a replay runs no Python of the work."""

    def capture_begin(self, pool, mode):
        self.calls, self.saved, self.replays = [], {}, 0
        self.launches = mock.patch(LAUNCH, lambda launch: self.calls.append((launch, (), {}, ())))
        self.launches.start()
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "equal", "lift_fresh")
        for tensor in tree_leaves((args, kwargs)) if function._schema.is_mutable else ():
            if torch.is_tensor(tensor):
                memory = tensor.untyped_storage()
                self.saved.setdefault(memory.data_ptr(), (memory, memory.clone()))
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or "empty" in function.overloadpacket.__name__):
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        self.launches.stop()
        for memory, before in self.saved.values():
            memory.copy_(before)

    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.calls:
            for target, value in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=False):
                target.copy_(value)

    def pool(self):
        return None

    def reset(self):
        self.calls = None


@pytest.fixture
def graphs(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("Real graphs are tested instead.")
    made = []
    monkeypatch.setattr(Iterative, "_is_worth_replaying", lambda solver, _: solver.covariance.can_replay())
    monkeypatch.setattr(replay, "_may_record", lambda: True)
    monkeypatch.setattr(iteration, "_WORTH_RECORDING", 1)
    monkeypatch.setattr(replay, "_recorder", lambda _, recorder=replay._Recorder(mock.Mock()): recorder)
    stand_ins = {"current_stream": mock.Mock(), "stream": contextlib.nullcontext, "set_sync_debug_mode": mock.Mock()}
    with mock.patch.multiple(torch.cuda, CUDAGraph=lambda: made.append(EmulatedGraph()) or made[-1], **stand_ins):
        yield made


def system(d, device="cpu", n=100):
    torch.manual_seed(1)
    covariance = tk.MaternKernel(1.5, lengthscale=0.3)(torch.rand(n, d)).to(device).evaluate_kernel().detach()
    noise, rhs = torch.full((n,), 0.1, device=device), torch.randn(n, 3, dtype=torch.float64, device=device)
    with tk.settings.memory_budget(16 * n * 20):
        found = Iterative(covariance, noise, torch.inf).answer(rhs, Goal(1e-7, 1e-4)).solution
    expected = torch.linalg.solve(covariance.type(torch.float64).to_dense() + noise.diag(), rhs)
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.usefixtures("tensor_cores")
def test_replayed_iterations_solve(graphs, monkeypatch):
    monkeypatch.setattr(iteration, "recurrence", FusedRecurrence)
    with tk.settings.backend("triton"):
        system(6)
        system(1, n=60)
    assert len(graphs) > 1 and sum(graph.replays for graph in graphs) > 10
    assert graphs[0].calls and not any(graph.calls for graph in graphs[1:])


def test_work_that_waits_for_the_device_is_not_recorded(graphs, monkeypatch):
    def advance(state, advance=Recurrence.advance):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        advance(state)

    monkeypatch.setattr(Recurrence, "advance", advance)
    monkeypatch.setattr(Iterative, "_is_worth_replaying", lambda *_: True)
    with warnings.catch_warnings(action="ignore"):
        system(6)
    assert not graphs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("d", [2, 6])
def test_real_graphs_solve_and_free_their_memory(d, monkeypatch):
    monkeypatch.setattr(iteration, "_WORTH_RECORDING", 1)
    monkeypatch.setattr(replay, "_may_record", lambda: True)
    reserved = []
    for _ in range(6):
        system(d, "cuda", 3000)
        reserved.append(torch.cuda.memory_reserved())
    assert replay._recorder(torch.empty(0, device="cuda").device).first is not None
    assert reserved[-1] <= reserved[2]
