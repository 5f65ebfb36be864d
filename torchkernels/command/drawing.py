"""The picture of a fitted model."""

from matplotlib.figure import Figure
from torch import Tensor

from .datasets import Dataset
from .scoring import HALF_WIDTH


def draw(
    data: Dataset, train_count: int, held_out: Tensor, mean: Tensor, deviation: Tensor, surface: Tensor | None
) -> Figure:
    """Held-out predictions, and for a grid the true and the predicted `surface`. Values are in the target's units."""
    figure = Figure(figsize=(4.4 if surface is None else 13.5, 4.0), layout="constrained")
    *maps, scatter = figure.subplots(1, 1 if surface is None else 3, squeeze=False)[0]
    if surface is not None and data.grid:
        titles = ("Truth", f"Predicted from {train_count:,} of {len(surface):,} points")
        for axes, values, title in zip(maps, (data.targets, surface), titles, strict=True):
            image = axes.imshow(
                values.view(data.grid), cmap="terrain", vmin=data.targets.min(), vmax=data.targets.max()
            )
            axes.set(title=title, xlabel=data.input_names[1], ylabel=data.input_names[0])
        figure.colorbar(image, ax=maps, label=data.target_name, shrink=0.85)
    scatter.errorbar(held_out, mean, HALF_WIDTH * deviation, fmt=".", markersize=2, elinewidth=0.3, ecolor="0.75")
    scatter.axline((held_out.mean().item(),) * 2, slope=1, color="black", linewidth=0.6)
    scatter.set_title("Held-out points, with 95% intervals")
    # A column's name is text, not matplotlib's mathematics.
    scatter.set_xlabel(f"true {data.target_name}", parse_math=False)
    scatter.set_ylabel(f"predicted {data.target_name}", parse_math=False)
    return figure
