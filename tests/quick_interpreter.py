"""Spares Triton's interpreter the work that it repeats or throws away. No result changes."""

import dataclasses
from functools import wraps

import triton
import triton.language as tl
from triton.runtime import interpreter

# These are private parts of Triton. Under a release whose source has not been read, the tests only take longer.
KNOWN_RELEASES = ("3.6.", "3.8.")


def install():
    if not triton.__version__.startswith(KNOWN_RELEASES):
        return
    _skip_unread_overflow_checks()
    _patch_the_language_once_a_launch()
    _remember_numpy_types()
    _remember_shapes()


def _skip_unread_overflow_checks():
    """Each integer operation is repeated in 64 bits, for an assertion that only debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_a_launch():
    """Each call of a device function walks through all of `triton.language` again."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) in modules:
            return None
        modules.add(id(function.__globals__))
        return patch(function)

    @wraps(launch)
    def launch_afresh(*arguments, **keywords):
        modules.clear()
        return launch(*arguments, **keywords)

    # CPython maps and unmaps memory whenever calls cross the end of a chunk of frames. A large frame gets a large one.
    launch_afresh.__code__ = launch_afresh.__code__.replace(co_stacksize=2**16)
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_numpy_types():
    find, found = interpreter._get_np_dtype, {}

    def remembered(kind):
        if (name := kind.scalar.name) not in found:
            found[name] = find(kind)
        return found[name]

    interpreter._get_np_dtype = remembered


def _remember_shapes():
    """Each value and each type checks its shape and wraps its sizes anew."""
    make_type, make_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        if (key := (element_ty.name, *shape)) not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
