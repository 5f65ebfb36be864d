"""Minimises the six-hump camel function by Thompson sampling, with joint draws at 50,000 candidates."""

import matplotlib.pyplot as plt
import torch
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.test_functions import SixHumpCamel
from botorch.utils.sampling import draw_sobol_samples

import torchkernels as tk

torch.manual_seed(0)
camel, bounds = SixHumpCamel(), torch.tensor([[-2.0, -1.0], [2.0, 1.0]], dtype=torch.float64)
candidates = draw_sobol_samples(bounds, n=50_000, q=1, seed=0).squeeze(1)
x = candidates[:32]

for _ in range(3):
    kernel = tk.ScaleKernel(tk.MaternKernel(1.5, ard_num_dims=2))
    # BoTorch maximises, so the model sees the negated values.
    model = SingleTaskGP(x, -camel(x)[:, None], covar_module=kernel, input_transform=Normalize(2, bounds=bounds))
    tk.fit(model)
    with torch.no_grad():
        x = torch.cat([x, MaxPosteriorSampling(model)(candidates, num_samples=16)])
print(f"Best of {len(x)} evaluations: {camel(x).min():.3f} (the minimum is {camel.optimal_value:.3f})")

across, up = (torch.linspace(low, high, 100, dtype=x.dtype) for low, high in bounds.mT)
plt.figure(figsize=(7.5, 3.5), layout="constrained")
plt.contourf(across, up, camel(torch.cartesian_prod(across, up)).view(100, 100).mT, 20, cmap="Greys")
rounds = (torch.arange(len(x)) // 16 - 1).clamp_min(0)
plt.colorbar(plt.scatter(*x.mT, c=rounds, s=18, cmap="plasma", clip_on=False), label="round", ticks=range(4))
plt.title("Each point after round 0 is the best of one joint draw")
plt.savefig("thompson_sampling.png")
