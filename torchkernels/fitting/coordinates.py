"""A model's parameters as one array for an optimiser: logarithms where they are positive, within their bounds."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray

_MARGIN = 1e-6  # How near to a bound a value may come, relatively. float32 can still tell the two apart.
_NUDGE = 1e-9  # The step of a difference quotient in float64, well within that margin.
_OFFSET_OF_ZERO = 1e-2  # Added to a parameter that starts at 0, which has no logarithm.


class Coordinates:
    """Arrays are (groups, size). Each group's parameters affect a loss of their own."""

    def __init__(self, model: Any, groups: int = 1) -> None:
        found = [entry for entry in model.named_parameters_and_constraints() if entry[1].requires_grad]
        self.groups, self.names = groups, [name for name, _, _ in found]
        self.parameters: list[Tensor] = [parameter for _, parameter, _ in found]
        self.given_constraints = [rule if raw.is_cpu else rule and deepcopy(rule).cpu() for _, raw, rule in found]
        # One without bounds, such as that of a covariance matrix, need not act on each entry alone.
        self.constraints = [
            rule if _has_bound(rule) and _is_inverted(rule) else None for rule in self.given_constraints
        ]
        self.edges = np.cumsum([0, *(parameter.numel() // groups for parameter in self.parameters)])
        self.size = int(self.edges[-1])
        values, lower, upper = map(self.joined, zip(*map(_limits, self.parameters, self.constraints), strict=True))
        self.logged = lower >= 0
        self.offset = np.where(self.logged & (values <= 0), _OFFSET_OF_ZERO, 0)
        self.lower, self.upper = self._of(lower), self._of(upper)
        self.lower += _MARGIN * self._magnitude(self.lower)
        self.upper -= _MARGIN * self._magnitude(self.upper)
        self.start = self.clipped(self._of(values))
        typical = [np.full_like(part, np.sqrt(np.mean(part**2)) or 1) for part in self._split(values)]
        self.least_unit = np.concatenate(typical, 1)

    def joined(self, tensors: Sequence[Tensor]) -> Array:
        return torch.cat([part.detach().reshape(self.groups, -1).cpu() for part in tensors], 1).double().numpy()

    def _split(self, array: Array) -> list[Array]:
        return np.split(array, self.edges[1:-1], -1)

    def by_name(self, array: Array) -> dict[str, Tensor]:
        parts = zip(self.names, self.parameters, self._split(array), strict=True)
        return {name: torch.tensor(part, dtype=raw.dtype).view(raw.shape).to(raw.device) for name, raw, part in parts}

    def _of(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.where(self.logged, np.log(np.where(self.logged, np.maximum(values + self.offset, 0), 1)), values)

    def _magnitude(self, point: Array) -> Array:
        return np.where(self.logged | np.isinf(point), 1, np.maximum(1, np.abs(point)))

    def clipped(self, point: Array) -> Array:
        return np.clip(point, self.lower, self.upper)

    def units(self, point: Array) -> Array:
        """The change in each coordinate that counts as large."""
        return np.where(self.logged, 1, np.maximum(self.least_unit, np.abs(point)))

    def _values(self, points: Array) -> Array:
        return np.where(self.logged, np.exp(np.where(self.logged, points, 0)) - self.offset, points)

    def value_errors(self, point: Array, deviations: Array) -> Array:
        """The constrained values' standard deviations, if the coordinates' error is a standard normal sum of these."""
        nudges = _MARGIN / np.abs(deviations / self.units(point)).max((1, 2), keepdims=True).clip(_NUDGE)
        parts = self._split(self._values(np.concatenate([point[None], point + nudges * deviations])))
        for place, (given, used) in enumerate(zip(self.given_constraints, self.constraints, strict=True)):
            if given is not used:
                raw = torch.from_numpy(parts[place]).reshape(-1, *self.parameters[place].shape)
                parts[place] = given.transform(raw).reshape(parts[place].shape).numpy()
        values = np.concatenate(parts, -1)
        return np.linalg.norm((values[1:] - values[0]) / nudges, axis=0)

    @torch.no_grad()
    def write(self, point: Array) -> Array:
        """Puts `point` into the model, and gives the derivatives of the raw parameters in it."""
        nudge = _NUDGE * self._magnitude(point)
        values = self._values(np.stack([point, point + nudge]))
        slopes = []
        for parameter, constraint, part in zip(self.parameters, self.constraints, self._split(values), strict=True):
            raw = torch.from_numpy(part).reshape(2, *parameter.shape)
            raw = raw if constraint is None else constraint.inverse_transform(raw)
            parameter.copy_(raw[0].to(parameter.dtype))
            slopes.append(np.diff(raw.numpy().reshape(2, self.groups, -1), axis=0)[0])
        return np.concatenate(slopes, 1) / nudge


def _has_bound(constraint: Any) -> bool:
    return constraint is not None and bool(
        (constraint.lower_bound.isfinite() | constraint.upper_bound.isfinite()).any()
    )


def _is_inverted(constraint: Any) -> bool:
    """`Positive(torch.exp)` keeps the inverse of softplus. Such a constraint's raw value is fitted as it is."""
    value = constraint.transform(torch.ones((), dtype=torch.float64))
    return torch.allclose(constraint.transform(constraint.inverse_transform(value)), value)


@torch.no_grad()
def _limits(parameter: Tensor, constraint: Any) -> list[Tensor]:
    """Its constrained value, and its lower and upper bound."""
    raw = parameter.detach().cpu().double()
    if constraint is None:
        return [raw, torch.full_like(raw, -torch.inf), torch.full_like(raw, torch.inf)]
    return [
        part.double().expand_as(raw)
        for part in (constraint.transform(raw), constraint.lower_bound, constraint.upper_bound)
    ]
