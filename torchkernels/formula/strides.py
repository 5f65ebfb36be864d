"""Lets a term's element read, besides its own axis of a point, the axis that lies a fixed stride further on."""

from functools import lru_cache

from .graph import Expr, X, node, ordered
from .primitives import derivative
from .terms import ADJOINT, Formula, Term, TermGradient


def beside(side: Expr, stride: int) -> Expr:
    """A symbol of its own, for sums only. `side` is X or Y, so that it follows when a formula is transposed."""
    return node("beside", side, data=stride)


@lru_cache(maxsize=4096)
def strided(term: Term) -> tuple[Expr, ...]:
    """The `beside` symbols that its element reads."""
    return tuple(found for found in ordered([term.element]) if found.op == "beside")


def axis_sums(whole: Formula, through: TermGradient, wants_rows: bool) -> list[tuple[int, bool, Expr]]:
    """`Formula.axis_sums`, and those of the row's strided axes."""
    term, first = through.term, len(whole.learnable) + through.term.axis
    symbols = [symbol for symbol in strided(term) if wants_rows and symbol.args[0] is X]
    further = [(first + symbol.data, True, ADJOINT * derivative(term.element, symbol)) for symbol in symbols]
    return whole.axis_sums(through, wants_rows) + further
