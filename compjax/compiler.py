"""The one door to XLA: `jax.jit`, without the part of the CPU compiler that gives wrong sums."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jaxlib.version

# These hand sums of broadcast products to YNNPACK, which gets some wrong and crashes on others.
AFFECTED_VERSIONS = ("0.10.2", "0.11.0")
YNNPACK_SHARE = "xla_cpu_experimental_ynn_fusion_type"
# On a GPU, XLA otherwise compiles and times many Triton kernels for each matrix product.
WITHOUT_TRITON_PRODUCTS: dict[str, object] = {"xla_gpu_enable_triton_gemm": False}


def is_affected() -> bool:
    """Whether programs compiled here need the guard. It starts JAX's back end."""
    return jaxlib.version.__version__ in AFFECTED_VERSIONS and jax.default_backend() == "cpu"


def quickly() -> dict[str, object]:
    """Compiler options for a program that would take longer to optimise than to run."""
    if jax.default_backend() == "gpu":
        return WITHOUT_TRITON_PRODUCTS | {"xla_gpu_autotune_level": 0}
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, object] = {"xla_backend_optimization_level": 0}
    if jaxlib.version.__version__.startswith("0.10."):  # Later ones have only the slower kind.
        options["xla_cpu_use_fusion_emitters"] = False
    return options | {"xla_cpu_parallel_codegen_split_count": 1}


class Program:
    """What `jit` returns. It is called, lowered and traced as the result of `jax.jit` is."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, dict(options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._outermost(*args, **kwargs)
        except ValueError as error:
            # JAX has no public way to ask beforehand whether a call is the outermost.
            if "can only be passed to top-level" not in str(error):
                raise
        if isinstance(jax.lax.iota(int, 1), jax.core.Tracer):
            return self._inner(*args, **kwargs)  # The program around it holds the options.
        # A bare `grad` would compile it with no options. Single operations are never fused.
        return self._function(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """See `jax.stages.Wrapped.lower`."""
        return self._outermost.lower(*args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """See `jax.stages.Wrapped.trace`."""
        return self._outermost.trace(*args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The shapes of the results, with nothing compiled."""
        return self._outermost.eval_shape(*args, **kwargs)

    @functools.cached_property
    def _outermost(self) -> Any:
        # Made on first use, since a decorator must not start the back end on import.
        guard = {YNNPACK_SHARE: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"} if is_affected() else {}
        return self._jit(guard | self._options.get("compiler_options", {}))

    @functools.cached_property
    def _inner(self) -> Any:
        return self._jit({})

    def _jit(self, compiler_options: dict[str, Any]) -> Any:
        options: dict[str, Any] = self._options | {"compiler_options": compiler_options}
        return jax.jit(self._function, **options)  # noqa: TID251


def jit(function: Callable[..., Any], **options: Any) -> Program:
    """`jax.jit`, guarded against the faults of jaxlib 0.10.2 and 0.11.0 on a CPU.

    Those versions can give a wrong sum of a broadcast product, or crash on one. The guard leaves
    the library at fault only plain matrix products. On any other version or device it adds nothing.
    XLA takes options only for a whole program, so use this for the outermost `jit` too.

    Args:
        function: A pure function.
        **options: Those of `jax.jit`, such as `static_argnums`.
    """
    return Program(function, options)
