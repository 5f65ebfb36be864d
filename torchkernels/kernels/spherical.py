"""Puts a kernel on the globe."""

import math
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..hardware import has_float64
from ..operators.exact import ExactOperator
from ..operators.hosted import to_host
from ..operators.kernel import KernelOperator
from ..private import is_symbolic
from .base import Kernel, distinct
from .children import child_operator, takes_float64, validity
from .lazy import result_dtype


def _on_unit_sphere(degrees: Tensor) -> Tensor:
    """In float64. All names of one place, such as any longitude at a pole, give the same bits."""
    longitude, latitude = degrees.double().unbind(-1)
    if not is_symbolic() and (beyond := latitude.abs() > 90).any():
        raise ValueError(
            f"A latitude must be in [-90, 90], not {latitude[beyond][0].item():g}. "
            "SphericalKernel takes longitude and then latitude, in degrees."
        )
    east = (longitude - 360 * (longitude.detach() / 360 + 0.5).floor()).deg2rad()
    ring = (90 - torch.where(latitude < 0, -latitude, latitude)).deg2rad().sin()
    return torch.stack([ring * east.cos(), ring * east.sin(), latitude.deg2rad().sin()], -1)


class SphericalKernel(Kernel):
    """An isotropic `base_kernel` of the chord between two places, each a longitude and a latitude in degrees.

    Every kernel that is a covariance in three dimensions is one on the sphere.

    Args:
        radius: The sphere's, in the units of the base kernel's lengthscale. 6371 gives kilometres on the Earth.
    """

    def __init__(self, base_kernel: gpytorch.kernels.Kernel, radius: float = 1.0, **options: Any) -> None:
        if not 0 < radius < math.inf:
            raise ValueError(f"radius must be in (0, inf), not {radius}.")
        for part in (base_kernel, *base_kernel.sub_kernels()):
            if (part.ard_num_dims or 1) > 1 or part.active_dims is not None or getattr(part, "norm", 2) != 2:
                raise ValueError(
                    f"The base kernel must be isotropic, and {type(part).__name__} has ard_num_dims, active_dims or "
                    "another norm. To choose the columns of longitude and latitude, give SphericalKernel active_dims."
                )
        self._set_up(**options)
        self.base_kernel, self.radius = base_kernel, float(radius)

    def check_inputs(self, x1: Tensor, x2: Tensor) -> None:
        super().check_inputs(x1, x2)
        if x1.shape[-1] != 2:
            raise ValueError(f"SphericalKernel takes longitude and latitude, not {x1.shape[-1]} dimensions.")

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        self.refuse_batch_of_dims(last_dim_is_batch)
        self.check_inputs(x1, x2)
        places = [self.radius * _on_unit_sphere(to_host(x)) for x in distinct(x1, x2)]
        dtype = result_dtype(x1, x2, self.parameters())

        def evaluated(dtype: torch.dtype) -> ExactOperator:
            points = [side.to(dtype).to(x1.device) for side in places]
            found = child_operator(self.base_kernel, points[0], points[-1], False, **params)
            return found.expanded(torch.broadcast_shapes(found.batch_shape, self._batch_shape))

        if dtype == torch.float64 or not (has_float64(x1.device) and takes_float64(self.base_kernel)):
            return evaluated(dtype)
        # float32 would round a place on the Earth by 20 cm, so the points stay float64.
        wide = evaluated(torch.float64)
        if not isinstance(wide, KernelOperator):
            return wide.type(dtype)
        like = evaluated(dtype) if wide.formula.has_tables else wide
        return KernelOperator(like.parameters.to(dtype), *wide.points, formula=like.formula, refuse=like.refuse)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.base_kernel.num_outputs_per_input(*[x.new_empty(0, 3) for x in (x1, x2)])

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return validity(self.base_kernel, 3)

    def settings_repr(self) -> dict[str, Any]:
        return {"radius": self.radius}
