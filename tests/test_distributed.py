"""Two gloo ranks on this machine."""

import processes
import pytest

SETUP = """
import datetime, os, sys, gps, pytest, torch, torch.distributed as dist, torchkernels as tk
from catalogue import CASES
from torchkernels.testing import relative_error

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=120), 2, rank)
shared = tk.settings.process_group(dist.group.WORLD)
torch.manual_seed(0)
"""


@pytest.fixture
def on_two_ranks(tmp_path):
    def run(code):
        ranks = [processes.start("-c", SETUP + code, rank, tmp_path / "store", OMP_NUM_THREADS="1") for rank in (0, 1)]
        return [processes.finish(rank) for rank in ranks]

    return run


def test_two_ranks_give_one_ranks_results(on_two_ranks):
    on_two_ranks("""
kernel = CASES["Composite"].make(3)
for n, m in ((1, 5), (333, 77), (2501, 0)):
    x, v = torch.randn(n, 3, requires_grad=True), torch.randn(m or n, 3, requires_grad=True)
    y = torch.randn(m, 3, requires_grad=True) if m else x
    with shared:
        ours = kernel(x, y) @ v
    results = [
        [product, *torch.autograd.grad(product.square().sum(), [x, y, v, *kernel.parameters()])]
        for product in (ours, kernel(x, y) @ v)
    ]
    assert max(map(relative_error, *results)) < 1e-4

# Where only parameters take a gradient, each rank visits its rows' tiles above the diagonal.
kernel, (x, w) = tk.MaternKernel(ard_num_dims=3).double(), torch.randn(2, 1501, 3, dtype=torch.float64)
with shared:
    ours = gps.gradient((w * (kernel(x) @ x)).sum(), kernel)
assert relative_error(ours, gps.gradient((w * (kernel(x).to_dense() @ x)).sum(), kernel)) < 1e-10

alone = [dist.new_group([member]) for member in (0, 1)][rank]
if rank:
    # This rank's machine would decide otherwise.
    from torchkernels.solvers import costs
    own, costs._own = costs._own, lambda device: own(device)._replace(direct_size=10**5)
    costs._agreed = lambda group, device, agreed=costs._agreed: own(device) if group is alone else agreed(group, device)
for lengthscale in (0.01, 0.5):
    (x, y), test_x = gps.data(3101, dtype=torch.float32), torch.rand(11, 2)

    def outcomes():
        model = gps.ExactGP(x, y, tk.ScaleKernel(tk.MaternKernel(lengthscale=lengthscale)))
        model.likelihood.noise = 0.01
        value = gps.loss(model)
        return value, gps.gradient(value, model), *gps.predict(model, test_x)

    torch.manual_seed(0)
    with tk.settings.process_group(alone):
        expected = outcomes()
    torch.manual_seed(rank)
    with shared:
        actual = outcomes()
    torch.manual_seed(0)
    errors = list(map(relative_error, actual, expected))
    assert max(errors) < 1e-3, errors
    both = [None, None]
    dist.all_gather_object(both, [part.detach() for part in actual])
    assert all(map(torch.equal, *both))

model, test_x = gps.ExactGP(*gps.data(120), tk.MaternKernel(1.5)).double().eval(), torch.rand(330, 2).double()
def draws(seed):
    torch.manual_seed(seed)
    small, paths = model(test_x).sample(), tk.sample_paths(model, 2, 256)(test_x)
    with gps.iterative():
        return small, paths, model.train().eval()(test_x).sample(torch.Size([2]))

expected = draws(0)
with shared:
    assert max(map(relative_error, draws(rank), expected)) < 1e-3
    posterior, own = model(test_x), torch.full((330,), float(rank)).double()
    assert torch.equal(posterior.sample(base_samples=own), posterior.mean) == (rank == 0)
dist.barrier()
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down.
""")


def test_two_ranks_share_a_far_field(on_two_ranks):
    on_two_ranks("""
from torchkernels.backends.far_field import planning
planning.SET_UP_COST["cpu"] = 0
kernel = tk.MaternKernel(1.5, lengthscale=0.3, active_dims=[0]) + tk.RQKernel(active_dims=[1])
x, y, v = torch.rand(8001, 2, requires_grad=True), torch.rand(9001, 2, requires_grad=True), torch.randn(9001, 2)
for rows in (x, y):
    def outcomes():
        matrix = kernel(rows, y).evaluate_kernel()
        product = matrix @ v
        assert matrix.density() < 0.1
        slopes = torch.autograd.grad(product.square().sum(), [rows, y, *kernel.parameters()])
        return product, matrix.tangents(v[:, 0]), *slopes

    with shared:
        ours = outcomes()
    assert max(map(relative_error, ours, outcomes())) < 1e-5
dist.barrier()
os._exit(0)  # gloo's threads can abort an interpreter that is shutting down.
""")


def test_ranks_that_differ_or_die_give_an_error(on_two_ranks):
    on_two_ranks("""
x = torch.randn(1000, 2)
changed = x.clone()
changed[517, 1] += 1e-5 * rank
with shared:
    with pytest.raises(RuntimeError, match="different x1"):
        tk.RBFKernel()(changed) @ x
    with pytest.raises(RuntimeError, match="different x1"):
        tk.RBFKernel()(x[: 10 + 900 * rank]) @ x[: 10 + 900 * rank]
    with pytest.raises(RuntimeError, match="different vectors"):
        tk.RBFKernel()(x) @ changed
    with pytest.raises(RuntimeError, match="different targets"):
        gps.loss(gps.ExactGP(x, changed[:, 1], tk.RBFKernel()))
    if rank:
        os._exit(0)
    with pytest.raises(RuntimeError, match="(?i)connection|closed|reset"):
        tk.RBFKernel()(x) @ x
os._exit(0)
""")
