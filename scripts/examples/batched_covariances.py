"""Evaluates a batch of Matérn covariances in one call, each of its own order, and draws a sample from each."""

import matplotlib.pyplot as plt
import torch

import torchkernels as tk

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
orders = torch.tensor([0.2, 0.5, 1.0, 3.0])
kernel = tk.MaternKernel(orders, learn_nu=True, lengthscale=0.2, batch_shape=orders.shape).to(device)
x = torch.linspace(0, 1, 1000, device=device)

with torch.no_grad():
    covariances = kernel(x)  # Lazy, and shaped (4, 1000, 1000).
    row_sums = covariances @ torch.ones(1000, 1, device=device)  # This stores no matrix.
    # The same normal numbers for all, so that only the order differs.
    samples = (covariances.add_jitter(1e-6).cholesky() @ torch.randn(1000, 1, device=device)).cpu()
    matrices = covariances.to_dense().cpu()
print("Mean covariance for each order:", [round(value, 3) for value in (row_sums.mean((1, 2)) / 1000).tolist()])

figure, axes = plt.subplots(2, 4, figsize=(10, 4.5), layout="constrained", sharey="row")
for (above, below), order, matrix, sample in zip(axes.T, orders, matrices, samples, strict=True):
    above.imshow(matrix.numpy(), vmin=0, vmax=1, extent=(0, 1, 1, 0))
    above.set_title(f"ν = {order:g}")
    below.plot(x.cpu(), sample, linewidth=0.7)
figure.savefig("batched_covariances.png")
