"""JAX settings that suit a process of our own. The Python interface leaves them to its caller."""

import os
import warnings

import platformdirs

_CACHE_BYTES = 200_000_000


def configure_jax() -> None:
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
