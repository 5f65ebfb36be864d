"""Which points each point conditions on, and whether those of an earlier step still serve."""

from typing import NamedTuple

import torch
from torch import Tensor

from .neighbours import earlier_neighbours

_MAX_STRETCH = 1.3  # Of one axis against another. Nine in ten of a point's nearest neighbours then stay so.
_MAX_SHIFT = 1e-5  # In standard deviations: what rounding does to the same points.


class Neighbourhood(NamedTuple):
    size: int
    ridge: float
    """Shrinks the weights: in many dimensions the best ones feed back on each other, and leave U nearly singular.

    It is relative to the variance that the neighbours leave, so a duplicate keeps its weight of nearly 1.
    """


SPATIAL = Neighbourhood(31, ridge=0.0)  # With the point itself, they fill two vector registers.
SCATTERED = Neighbourhood(7, ridge=1.0)


class Neighbours(NamedTuple):
    groups: Tensor
    """Each point's neighbours, and then the point itself."""
    positions: Tensor

    def serve(self, positions: Tensor, neighbourhood: Neighbourhood) -> bool:
        """Whether these are the same points, under lengthscales of nearly the same proportions."""
        if positions.shape != self.positions.shape or self.groups.shape[1] != neighbourhood.size + 1:
            return False
        now, then = positions.std(0), self.positions.std(0)
        shift, stretch = (positions / now - self.positions / then).abs().max(), now / then
        return bool((shift <= _MAX_SHIFT) & (stretch.max() <= _MAX_STRETCH * stretch.min()))


def find_neighbours(positions: Tensor, order: Tensor, neighbourhood: Neighbourhood) -> Neighbours:
    """Each point's nearest among those before it in `order`."""
    searched = positions
    if neighbourhood is not SPATIAL:
        # The search sorts along three axes, which should hold as much of the spread as three can.
        searched = positions @ torch.linalg.eigh((positions.mT @ positions).cpu()).eigenvectors.to(positions.device)
    index = order.new_empty(len(order), neighbourhood.size + 1)
    index[order] = torch.cat([order[earlier_neighbours(searched[order], neighbourhood.size)], order[:, None]], 1)
    return Neighbours(index, positions)
