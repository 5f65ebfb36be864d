"""A device without float64, as Apple's MPS is: tensors that are labelled "meta", and keep their values on the CPU."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from torchkernels import hardware

DEVICE = torch.device("meta")
aten = torch.ops.aten
_MAY_MIX = (
    aten.copy_.default,
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
)


class Narrow(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("Cannot convert a tensor to float64, as this device doesn't support it.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"Narrow({self.held})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    involved, target = any(isinstance(tensor, Narrow) for tensor in tensors), kwargs.get("device")
    if not involved and target != DEVICE:
        return func(*args, **kwargs)
    if involved and func not in _MAY_MIX and any(type(tensor) is not Narrow and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{func} expected all tensors to be on the same device.")
    plain_args, plain_kwargs = tree_map_only(Narrow, lambda tensor: tensor.held, (args, kwargs))
    result = func(*plain_args, **(plain_kwargs | ({} if target is None else {"device": torch.device("cpu")})))
    if target not in (None, DEVICE) or (func is aten.copy_.default and not isinstance(args[0], Narrow)):
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Narrow, result))


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """These fill a tensor without dispatching."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0]):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs.get("device") or "cpu")
        return func(*args, **kwargs)


@contextlib.contextmanager
def narrow_device():
    hardware.has_float64.cache_clear()
    try:
        with _Constructors(), _Operations():
            yield DEVICE
    finally:
        hardware.has_float64.cache_clear()
