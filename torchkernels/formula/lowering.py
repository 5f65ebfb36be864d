"""Rewrites an expression in the operations that a backend can spell."""

from functools import partial

import torch

from .elementary import LN2
from .graph import ONE, ZERO, Expr, factors, node, rewrite
from .primitives import PRIMITIVES


def lower(root: Expr, backend: str, dtype: torch.dtype) -> Expr:
    """`root` in the operations that `backend` ("torch", "triton" or "llvm") can spell."""
    return rewrite(root, partial(_lower_node, backend=backend, dtype=dtype))


def _lower_node(current: Expr, backend: str, dtype: torch.dtype) -> Expr:
    if current.op == "tiny":
        return ZERO + torch.finfo(dtype).tiny
    if current.op in ("mul", "square", "abs") and ONE in current.args:
        return current.args[-1] if current.args[0] is ONE else current.args[0]
    if backend == "torch" and (quicker := _in_fewer_steps(current)) is not current:
        return quicker
    primitive = PRIMITIVES.get(current.op)
    # Triton's float64 exponential branches, and so serialises a tile.
    slow = (current.op, backend, dtype) == ("exp2", "triton", torch.float64)
    if primitive is None or primitive.expansion is None or (getattr(primitive, backend) and not slow):
        return current
    return lower(primitive.expansion(current, dtype), backend, dtype)


def _coefficient(root: Expr) -> tuple[Expr, Expr]:
    """`root` as a constant times the rest."""
    if root.op == "constant":
        return root, ONE
    return (root.args[0], root.args[1]) if root.op == "mul" and root.args[0].op == "constant" else (ONE, root)


def _in_fewer_steps(current: Expr) -> Expr:
    """What a compiler would do for torch, where every operation is a call."""
    if current.op == "mul" and current.uniform:
        (a, a_rest), (b, b_rest) = map(_coefficient, current.args)
        return (a * b) * (a_rest * b_rest)
    if current.op == "add" and current.args[0].op == "mul" and current.args[1].op == "constant":
        # A step of Horner's rule. With two uniform operands, addcmul would not be vectorised.
        product, constant = current.args
        if not any(factor.uniform for factor in product.args):
            return node("add_product", constant, *product.args)
    if current.op == "exp" and not current.uniform:
        uniform, varying = factors(current.args[0])
        constant, rest = _coefficient(uniform)
        if constant is not ONE:
            # The change of base is free here, and on the CPU exp2 takes a third of the time.
            return node("exp2", (constant / LN2 * rest) * varying)
    return current
