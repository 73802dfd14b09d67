"""JAX's persistent compilation cache, which spares the second start its compiling."""

import os
import tempfile
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_MOST_BYTES = 2 << 30  # Beyond it JAX drops what has gone unused for longest.
_LEAST_SECONDS = 0.1


def cache_compilations() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been told otherwise.

    Not in a sweep on many hosts. Only process 0 would write it, and on the next start the others
    would wait for hours for that process's share of the tuning of programs that it had skipped.
    """
    if jax.distributed.is_initialized():
        return
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "compjax", "xla")
        # Whoever can write there can have code run.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # No home, or a read-only one: compile each time.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    compilation_cache.reset_cache()  # If a program has been compiled, JAX has stopped looking.
