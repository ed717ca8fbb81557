"""Settings that suit a process of our own. The Python interface leaves them to its caller."""

import ctypes
import os
import platform
import warnings

import platformdirs

_CACHE_BYTES = 200_000_000
# Parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def configure_process() -> None:
    _configure_allocator()  # Before JAX starts its threads.
    import jax  # Not at the top, so that --help is quick.

    # Our own threads overlap the work, and JAX's dispatch thread would put them in one queue.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Arrays that a file builds as it loads are then float64 too.
    jax.config.update("jax_enable_x64", True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("dpaudit") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # A cache that cannot be read or written only costs time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _configure_allocator() -> None:
    """One heap that keeps its pages.

    By default glibc gives each thread a heap with its own high-water mark, and hands freed batches
    back to the system, so that the next batch has to fault them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**28)
