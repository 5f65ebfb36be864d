"""Random features of a formula: φ with E φ(x) φ(y) = k(x, y).

A feature is cos(ωᵀx + b), times a random projection of x for each dot product in the formula. That is a formula too,
of a point and the feature's own numbers, so the fused loops evaluate it.
"""

from __future__ import annotations

import math
import operator as operators
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..formula.graph import node, quantity
from ..formula.terms import PRODUCT, Formula, Term, formula
from ..operators.kernel import KernelOperator
from .samplers import LINEAR_RESIDUAL, Draws, Reading, norm_order
from .spectra import Array

_EAGERNESS = 0.7  # The share of features that seek out rare frequencies. The factors of a product divide it.


class Features:
    """`groups` independent sets of `count` features, for each member of a batch of covariances."""

    def __init__(self, covariance: KernelOperator, groups: int, count: int, random: Generator) -> None:
        self.formula, batch_shape = covariance.formula, covariance.batch_shape
        parameters = covariance.parameters.detach().double().cpu().reshape(-1, self.formula.num_parameters)
        rows, points = (
            side.detach().double().cpu().reshape(len(parameters), *side.shape[-2:])
            for side in (covariance.points[0], covariance.points[-1])
        )
        self.circles = [term for term in self.formula.terms if _is_circle(term, parameters, rows, points)]
        members = [Reading(self.formula, self.circles, *own) for own in zip(parameters, rows, points, strict=True)]
        found = [[member.sampler(count, _EAGERNESS, random) for _ in range(groups)] for member in members]
        self.terms = [term for term, _ in found[0][0].projections]

        def stacked(arrays: list[Any]) -> Tensor:
            tensor = torch.from_numpy(np.array(arrays)).to(covariance.device)
            return tensor.view(*batch_shape, *tensor.shape[1:])

        def numbers(draws: Draws) -> Array:
            rates, powers = np.split(draws.frequencies, [self.formula.num_axes + len(self.circles)], 1)
            phases = random.uniform(0, 2 * math.pi, (count, 1))
            return np.concatenate([powers, rates, phases, *[vectors for _, vectors in draws.projections]], 1)

        self.columns = stacked([[numbers(draws) for draws in own] for own in found])
        self.amplitudes = stacked([[np.sqrt(2 * draws.importance / count) for draws in own] for own in found])
        """(..., groups, count)"""
        self.centre = points.mean(1).view(*batch_shape, 1, self.formula.num_axes).to(covariance.device)
        self.maps = stacked([member.map for member in members]) if not covariance.symmetric else None

    def __call__(self, rows: Tensor, points: Tensor) -> KernelOperator:
        """(..., groups, n, count), without the amplitudes. The arguments are the two sides of a covariance's points."""
        rows, points = rows.double(), points.double()
        if self.maps is not None and not _is_close(points.detach() @ self.maps, rows.detach()):
            raise ValueError("Paths can be evaluated only at the tasks or categories that the training data has.")
        centred, ones = points - self.centre, points.new_ones(*points.shape[:-1], 1)
        for term in self.formula.terms:
            if norm_order(term) == 0:
                codes = centred.narrow(-1, term.axis, term.size).detach()
                centred = centred.slice_scatter(codes, -1, term.axis, term.axis + term.size)
        across, up = (points[..., [term.axis + side for term in self.circles]] for side in (0, 1))
        log_radii = across.hypot(up).clamp_min(torch.finfo(up.dtype).tiny).log()
        sides = [
            torch.cat([centred, up.atan2(across)], -1),
            *[points.narrow(-1, term.axis, term.size) for term in self.terms],
        ]
        joined = torch.cat([log_radii, *[part for side in sides for part in (side, ones)]], -1).unsqueeze(-3)
        product = _feature_formula(len(self.circles), tuple(side.shape[-1] + 1 for side in sides))
        return KernelOperator(ones.new_ones(product.num_parameters), joined, self.columns, formula=product)


@cache
def _feature_formula(circles: int, sizes: tuple[int, ...]) -> Formula:
    """exp(a dot product) if there are circles, times cos(the next), times the others."""
    operations, sizes = (("exp", "cos"), (circles, *sizes)) if circles else (("cos",), sizes)
    terms = [Term(PRODUCT, sum(sizes[:place]), 0, size, fixed_weight=True) for place, size in enumerate(sizes)]
    factors = [quantity(place) for place in range(len(terms))]
    factors[: len(operations)] = map(node, operations, factors)
    return formula(reduce(operators.mul, factors), tuple(terms), sum(sizes), max(sizes), False, False)


def _is_circle(term: Term, parameters: Tensor, rows: Tensor, points: Tensor) -> bool:
    """Whether it is the cosine of a difference of phases, as `Pair.cosines` writes one."""
    if not (term.is_dot and term.size == 2 and (parameters.narrow(-1, term.weight, 2) == 1).all()):
        return False
    rows, points = (side.narrow(-1, term.axis, 2) for side in (rows, points))
    return torch.equal(rows, points) and bool(((points.norm(dim=-1) - 1).abs() < LINEAR_RESIDUAL).all())


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool(((found - expected).abs() <= LINEAR_RESIDUAL * expected.abs().amax(-1, keepdim=True)).all())
