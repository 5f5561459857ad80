"""The compile policy: every kernel is lazy, releases the GIL, allocates nothing and is cached.

Kernels take their scratch space as arguments. That lets them be compiled without reference
counting, which would otherwise cost two atomic operations for each array handed to a helper.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numba
from numba.extending import overload, register_jitable

from fastgd.kernels.machine import internals

# No fastmath: vector code is written out in simd.py, so sums keep the order they are given in.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS = {**_OPTIONS, "forceinline": True, **internals.helper_pipeline()}

internals.hold_compiler_lock_across_forks()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that Python calls."""
    if not numba.config.DISABLE_JIT:
        return internals.cached(numba.njit(nogil=True, **_OPTIONS)(function))

    @functools.wraps(function)
    def refuse(*arguments: Any) -> NoReturn:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but fastgd's kernels are vector instructions that only "
            "Numba's compiler can run. Unset it before starting Python."
        )

    return refuse


def inline(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels, which absorb it. Python can still call it."""
    return register_jitable(**_HELPER_OPTIONS)(function)


def generic(declaration: Callable[..., Any]) -> Any:
    """Declare a helper whose body is chosen, at compile time, by its first argument's class.

    Bodies are added with ``@declaration.register(SomeNamedTuple)``. This is how one loop serves
    dense and sparse rows at no cost; passing functions as arguments would defeat the cache.
    """
    bodies: dict[type, Callable[..., Any]] = {}

    def register(*classes: type) -> Callable[[Callable[..., Any]], None]:
        return lambda body: bodies.update(dict.fromkeys(classes, body))

    @overload(declaration, jit_options=_HELPER_OPTIONS, strict=False)
    def choose(*arguments: Any) -> Any:
        return bodies.get(getattr(arguments[0], "instance_class", type(None)))

    declaration.register = register  # type: ignore[attr-defined]
    return declaration
