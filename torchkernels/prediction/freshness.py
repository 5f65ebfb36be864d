"""Renews a model's caches when anything that they were computed from has changed.

Version counters cannot tell, since GPyTorch's setters write `.data`. So each prediction compares values.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.models.exact_prediction_strategies import prediction_strategy as kernels_strategy
from torch import Tensor

from ..private import as_constants, is_symbolic, is_wrapped
from .strategy import ExactPredictionStrategy, brings_strategy, prediction_strategy, tracks_training_data

_PLAIN = {bool, int, float, str, type(None), torch.Size, torch.dtype, torch.device}
# What every module has besides its parameters and buffers.
_NOT_STATE = frozenset(vars(gpytorch.Module())) - {"_parameters", "_buffers", "training"} | {"prediction_strategy"}
_CACHE_PREFIXES = ("_cached_", "_memoize_")


@lru_cache(maxsize=1024)
def _state_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name not in _NOT_STATE and not name.startswith(_CACHE_PREFIXES)]


class State:
    """The tensors and other attributes of a model and all its modules."""

    def __init__(self, modules: list[torch.nn.Module], arguments: dict[str, Any]) -> None:
        self.outline: list[Any] = [torch.is_inference_mode_enabled(), *map(id, modules), *map(type, modules)]
        self.tensors: list[Tensor] = []
        self._add(arguments.values())
        for attributes in map(vars, modules):
            self._add(map(attributes.get, _state_names(tuple(attributes))))

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in _PLAIN:
                self.outline.append(value)
            elif isinstance(value, dict):
                self._add(value.values())
            elif isinstance(value, Tensor) and value.layout is torch.strided:
                self.tensors.append(value)
                self.outline.append(value.shape)
            elif isinstance(value, (list, tuple)):
                self._add(value)
            else:
                self.outline.append(value.tobytes() if isinstance(value, np.ndarray | np.generic) else id(value))

    def copied(self) -> tuple[list[Any], list[Tensor]]:
        """As few tensors as can be, since each comparison waits for the device. As bytes, NaN equals itself."""
        groups = defaultdict(list)
        with torch.no_grad():
            for tensor in self.tensors:
                groups[tensor.dtype, tensor.device].append(tensor.flatten())
            return [*self.outline, *groups], [torch.cat(group).view(torch.uint8) for group in groups.values()]


_seen: weakref.WeakKeyDictionary[torch.nn.Module, tuple[list[Any], list[Tensor]]] = weakref.WeakKeyDictionary()


def _has_changed(model: torch.nn.Module, state: State) -> bool:
    """Since the last time that this was asked."""
    before, now = _seen.get(model), state.copied()
    _seen[model] = now
    return before is None or before[0] != now[0] or not all(map(torch.equal, before[1], now[1]))


def _clear_caches(modules: list[torch.nn.Module]) -> None:
    for module in modules:
        if isinstance(module, gpytorch.Module):
            module._clear_cache()


@contextmanager
def fresh_caches(model: Any, modules: list[torch.nn.Module], arguments: dict[str, Any]) -> Iterator[None]:
    """For one prediction. An ExactGP also gets its strategy here, which is ours unless its kernel brings another."""
    with as_constants():
        state = State(modules, arguments)
    # What a transform is following cannot be kept, or compared.
    followed = is_symbolic() and any(map(is_wrapped, state.tensors))
    exact, earlier = isinstance(model, gpytorch.models.ExactGP), getattr(model, "prediction_strategy", None)
    with as_constants(*state.tensors):
        # A graph for autograd serves only one backward pass.
        stale = followed or _has_changed(model, state) or tracks_training_data()
        if stale or (exact and earlier is None):
            _clear_caches(modules)
            if exact:
                model.prediction_strategy = _strategy(model, None if followed else earlier, arguments)
    try:
        yield
    finally:
        if followed:
            _clear_caches(modules)


def _strategy(model: Any, earlier: Any, arguments: dict[str, Any]) -> Any:
    inputs = list(model.train_inputs)
    if isinstance(earlier, ExactPredictionStrategy):
        # Fantasies at the same points hold them expanded, and share one covariance.
        dims = earlier.train_inputs[0].dim()
        inputs = [x[0] if x.dim() == dims + 1 and not x.stride(0) else x for x in inputs]
    prior = model._get_train_prior_distribution(inputs, **arguments)
    build = kernels_strategy if brings_strategy(prior.lazy_covariance_matrix) else prediction_strategy
    strategy = build(inputs, prior, model.train_targets, model.likelihood)
    if isinstance(earlier, ExactPredictionStrategy) and isinstance(strategy, ExactPredictionStrategy):
        strategy.observations = earlier.observations
    return strategy
