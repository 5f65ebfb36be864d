"""Cuts a sum or a product into shorter formulas."""

from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import NamedTuple

from .graph import ONE, Expr, add, factors, multiply, ordered
from .terms import Formula, formula, renumbered

MAX_TERMS = 32  # Up to here compile time is still about linear, and one pass over the pairs is quickest.
_TERMS_PER_PIECE = 16  # They outweigh the product with a right-hand side, which each piece repeats.


class Piece(NamedTuple):
    """`formula` takes these entries of the whole's parameters and points. Pieces of one kind share compiled code."""

    formula: Formula
    parameters: tuple[int, ...]
    axes: tuple[int, ...]


class Split(NamedTuple):
    pieces: tuple[Piece, ...]
    product: bool


@lru_cache(maxsize=256)
def split(whole: Formula) -> Split | None:
    """Of a long formula, since compile time grows faster than its length."""
    if len(whole.terms) <= MAX_TERMS:
        return None
    uniform, varying = factors(whole.profile)
    if varying.op not in ("add", "mul"):
        return None
    groups: list[list[Expr]] = [[]]
    for operand in _operands(varying, varying.op):
        if groups[-1] and len(_terms_under(whole, [*groups[-1], operand])) > _TERMS_PER_PIECE:
            groups.append([])
        groups[-1].append(operand)
    if varying.op == "add":
        profiles = [uniform * reduce(add, group) for group in groups]
    else:
        scales, share = _operands(uniform, "mul"), _TERMS_PER_PIECE
        shares = [scales[place * share : (place + 1) * share] for place in range(len(groups) - 1)]
        shares.append(scales[len(shares) * share :])
        profiles = [reduce(multiply, [*own, *group], ONE) for own, group in zip(shares, groups, strict=True)]
    pieces = tuple(_piece(whole, profile) for profile in profiles)
    shorter = all(len(piece.formula.terms) < len(whole.terms) for piece in pieces)
    return Split(pieces, varying.op == "mul") if shorter else None


@lru_cache(maxsize=256)
def split_by_axes(whole: Formula) -> tuple[Piece, ...]:
    """The summands, gathered by the axes that they use. Empty if they all use the same."""
    groups: dict[frozenset[int], list[Expr]] = {}
    waiting = [whole.profile]
    while waiting:
        summand = waiting.pop()
        uniform, varying = factors(summand)
        if varying.op == "add":
            waiting += [uniform * part for part in varying.args[::-1]]
        else:
            terms = [whole.terms[number] for number in _terms_under(whole, [summand])]
            axes = frozenset(term.axis + axis for term in terms for axis in range(term.size))
            groups.setdefault(axes, []).append(summand)
    constants = groups.pop(frozenset(), [])
    if len(groups) < 2:
        return ()
    first, *rest = groups.values()
    return tuple(_piece(whole, reduce(add, group)) for group in (first + constants, *rest))


def _operands(root: Expr, op: str) -> list[Expr]:
    found, waiting = [], [root]
    while waiting:
        current = waiting.pop()
        if current.op == op:
            waiting += current.args[::-1]
        else:
            found.append(current)
    return found


def _terms_under(whole: Formula, roots: list[Expr]) -> list[int]:
    """With the earlier terms that their elements use."""
    direct = {found.data for found in ordered(roots) if found.op == "quantity"}
    return sorted(direct.union(_terms_under(whole, [whole.terms[index].element for index in direct]) if direct else ()))


def _piece(whole: Formula, profile: Expr) -> Piece:
    numbers = _terms_under(whole, [profile])
    terms = [whole.terms[number] for number in numbers]
    used = {term.weight + axis for term in terms for axis in range(term.size)}
    for found in ordered([profile, *(term.element for term in terms)]):
        if found.op == "parameter":
            used.add(found.data)
        elif found.op == "lookup":
            start, size, stride, derivatives = found.data
            used.update(start + order * stride + entry for order in range(derivatives + 1) for entry in range(size))
    parameters, axes = sorted(used), sorted({term.axis + axis for term in terms for axis in range(term.size)})
    slot = {index: place for place, index in enumerate(parameters)}
    renumber = partial(renumbered, of_parameter=slot.__getitem__, of_term=numbers.index)
    own = tuple(
        replace(term, element=renumber(term.element), axis=axes.index(term.axis), weight=slot[term.weight])
        for term in terms
    )
    nodes = set(ordered([profile]))
    falling = tuple(renumber(part) for part in whole.falling if part in nodes)
    decays = whole.decays and bool(falling)
    built = formula(renumber(profile), own, len(axes), len(parameters), whole.smooth, decays, falling)
    return Piece(built, tuple(parameters), tuple(axes))
