"""The compile policy: every kernel is lazy, releases the GIL, allocates nothing and is cached.

Kernels take their scratch space as arguments. That lets them be compiled without reference
counting, which would otherwise cost two atomic operations for each array handed to a helper.
"""

import contextlib
import functools
import hashlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import overload, register_jitable

# No fastmath: vector code is written out in simd.py, so sums keep the order they are given in.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class _HelperLibrary(JITCodeLibrary):
    """Keeps a helper's code for the kernels that absorb it, and makes no machine code of its own.

    Numba would otherwise optimise and assemble the same loops again at every level of nesting,
    which adds half again to the wait for a first call.
    """

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module in self._shared_module, self._final_module:
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = "linkonce_odr"  # dropped wherever nothing calls it
        super()._optimize_final_module()


class _HelperCompiler(Compiler):
    def define_pipelines(self) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _HelperLibrary(codegen, self.state.func_id.func_qualname)
        return super().define_pipelines()


_HELPER_OPTIONS = {**_OPTIONS, "forceinline": True, "pipeline_class": _HelperCompiler}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=lambda: global_compiler_lock.__init__(),
    )


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _Cache(NullCache):
    """Numba's disk cache, with one file for each signature, and never a reason to fail.

    Numba watches only a kernel's own file, so an edited helper would leave stale code; the stamp
    here covers the whole folder. Its shared index can also pair a signature with the wrong binary
    when two processes compile at once, which a file for each signature rules out.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._stamp = _source_digest()

    def _open(self, signature: Any) -> FunctionCache:
        cache = FunctionCache(self._function)
        processor = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
        key = hashlib.sha256(repr((signature, processor, numba.config.BOUNDSCHECK)).encode())
        name = f"{cache._impl.filename_base}-{key.hexdigest()[:16]}"
        stamp = self._stamp, cache._impl.locator.get_source_stamp()
        cache._cache_file = IndexDataCacheFile(cache.cache_path, name + self._stamp[:8], stamp)
        return cache

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            cache = self._open(signature)
        except RuntimeError:  # no writable folder
            return None
        try:
            return cache.load_overload(signature, context)
        except (EOFError, pickle.UnpicklingError, OSError):  # a truncated file
            with contextlib.suppress(OSError):
                cache.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(RuntimeError, OSError):
            self._open(signature).save_overload(signature, compiled)


def cached(dispatcher: Any) -> Any:
    """Give a Numba dispatcher the disk cache."""
    dispatcher._cache = _Cache(dispatcher.py_func)
    return dispatcher


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that Python calls."""
    return cached(numba.njit(nogil=True, **_OPTIONS)(function))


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
