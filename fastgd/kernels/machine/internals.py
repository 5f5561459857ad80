"""Every use of Numba's private classes. They only shorten the wait for compilation.

A Numba that lacks them therefore loses that, and nothing else: each is imported where it is used.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

_CHANGED = ImportError, AttributeError, TypeError  # how a change in Numba shows
_STAMP_LENGTH = 8
# The end of a cached file's name: the signature's digest, the stamp, and Numba's own suffix.
_CACHED_FILE = re.compile(rf"-[0-9a-f]{{16}}([0-9a-f]{{{_STAMP_LENGTH}}})(\.\d+\.nbc|\.nbi)$")


def cpu_features() -> str:
    """The instruction sets that Numba compiles for, such as "+avx2,-avx512f"."""
    with contextlib.suppress(*_CHANGED):
        from numba.core.codegen import get_host_cpu_features

        chosen = numba.config.CPU_FEATURES
        return str(get_host_cpu_features() if chosen is None else chosen)
    return ""


def helper_pipeline() -> dict[str, Any]:
    """Options that keep a helper's code for the kernels that absorb it, and make no machine code.

    Numba would otherwise optimise and assemble the same loops again at every level of nesting,
    which adds half again to the wait for a first call.
    """
    try:
        from numba.core.codegen import JITCodeLibrary
        from numba.core.compiler import Compiler
    except ImportError:
        return {}

    class HelperLibrary(JITCodeLibrary):
        def _optimize_final_module(self) -> None:
            self._shared_module = self._final_module.clone()
            for module in self._shared_module, self._final_module:
                for function in module.functions:
                    if not function.is_declaration:
                        function.linkage = "linkonce_odr"  # dropped wherever nothing calls it
            super()._optimize_final_module()

    class HelperCompiler(Compiler):
        def define_pipelines(self) -> Any:
            codegen = self.state.targetctx.codegen()
            self.state.library = HelperLibrary(codegen, self.state.func_id.func_qualname)
            return super().define_pipelines()

    return {"pipeline_class": HelperCompiler}


def hold_compiler_lock_across_forks() -> None:
    """A child forked while another thread compiles would inherit a lock that nobody releases."""
    with contextlib.suppress(*_CHANGED):  # Windows has no forks, and no register_at_fork
        from numba.core.compiler_lock import global_compiler_lock as lock

        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.__init__
        )


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _remove_stale_files(folder: str) -> None:
    """Delete what other versions of the kernels, or of Numba, left in a folder of the cache."""
    for path in Path(folder).iterdir():
        match = _CACHED_FILE.search(path.name)
        if match and not _source_digest().startswith(match[1]):
            path.unlink(missing_ok=True)


class _Cache:
    """Numba's disk cache, with one file for each signature, and never a reason to fail.

    Numba watches only a kernel's own file, so an edited helper would leave stale code; the stamp
    here covers the whole folder. Its shared index can also pair a signature with the wrong binary
    when two processes compile at once, which a file for each signature rules out.
    """

    def __init__(self, function: Callable[..., Any], no_cache: Any) -> None:
        self._function, self._no_cache = function, no_cache
        self._stamp = _source_digest()

    def __getattr__(self, name: str) -> Any:
        """Whatever else a dispatcher asks of its cache, it is answered as if it had none."""
        return getattr(self._no_cache, name)

    def _open(self, signature: Any) -> Any:
        from numba.core.caching import FunctionCache, IndexDataCacheFile
        from numba.core.registry import cpu_target

        cache = FunctionCache(self._function)
        processor = cpu_target.target_context.codegen().magic_tuple()
        key = hashlib.sha256(repr((signature, processor, numba.config.BOUNDSCHECK)).encode())
        name = f"{cache._impl.filename_base}-{key.hexdigest()[:16]}{self._stamp[:_STAMP_LENGTH]}"
        stamp = self._stamp, cache._impl.locator.get_source_stamp()
        cache._cache_file = IndexDataCacheFile(cache.cache_path, name, stamp)
        return cache

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            cache = self._open(signature)
        except (RuntimeError, *_CHANGED):  # the first is for want of a writable folder
            return None
        try:
            return cache.load_overload(signature, context)
        except (EOFError, pickle.UnpicklingError, OSError):  # a truncated file
            with contextlib.suppress(OSError):
                cache.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(RuntimeError, OSError, *_CHANGED):
            cache = self._open(signature)
            cache.save_overload(signature, compiled)
            _remove_stale_files(cache.cache_path)


def cached(dispatcher: Any) -> Any:
    """Give a Numba dispatcher the disk cache."""
    with contextlib.suppress(*_CHANGED):
        dispatcher._cache = _Cache(dispatcher.py_func, dispatcher._cache)
    return dispatcher
