"""Every private Numba name that the kernels use, each with a public replacement.

The private names save start-up and compilation time. If a Numba release lacks any of them, the
public interface generates the same kernels more slowly.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numba
from numba import extending

try:
    from numba.core.caching import FunctionCache
    from numba.core.ccallback import CFunc
    from numba.core.cpu import CPUTargetOptions
    from numba.core.typing.templates import AttributeTemplate
except ImportError:
    USES_PRIVATE_API = False
else:
    USES_PRIVATE_API = (
        hasattr(FunctionCache, "_load_overload")
        and hasattr(CPUTargetOptions, "_nrt")
        and hasattr(AttributeTemplate, "generic_resolve")
    )

# The NumPy error model omits division checks, and kernels need no reference-counting runtime.
_OPTIONS: dict[str, Any] = {"error_model": "numpy"} | ({"_nrt": False} if USES_PRIVATE_API else {})

if USES_PRIVATE_API:

    class _KernelCache(FunctionCache):  # type: ignore[misc]
        """A disk cache that does not first load Numba's standard library.

        Loading it takes half a second, and kernels link to none of it.
        """

        def load_overload(self, signature: Any, context: Any) -> Any:
            return self._load_overload(signature, context)


def compile_subroutine(function: Callable[..., Any], is_inlined: bool = False) -> Any:
    """Return a dispatcher that compiles `function` when a kernel first calls it."""
    return numba.njit(
        function, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=is_inlined, **_OPTIONS
    )


def compile_c_function(function: Callable[..., None], argument_types: tuple[Any, ...]) -> Any:
    """Compile `function` to a C function without a result, or load it from the disk cache.

    Returns:
        An object whose `address` attribute is valid while the object is alive.
    """
    if USES_PRIVATE_API and (compiled := _create_c_function(function, argument_types)):
        compiled.compile()
        return compiled
    signature = numba.void(*argument_types)
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No cache directory is writable.
        return numba.cfunc(signature, **_OPTIONS)(function)


def _create_c_function(function: Callable[..., None], argument_types: tuple[Any, ...]) -> Any:
    """Return an uncompiled `CFunc` with a `_KernelCache`, or None if its interface has changed."""
    try:
        c_function: Any = CFunc(function, (argument_types, numba.void), {}, _OPTIONS)
        if not hasattr(c_function, "_cache"):
            return None
        with contextlib.suppress(RuntimeError):  # No cache directory is writable.
            c_function._cache = _KernelCache(function)
    except TypeError:
        return None
    return c_function


class AttributeRegistry:
    """The read-only attributes of a class of Numba types.

    Args:
        owner_class: The subclass of `numba.types.Type` that has the attributes.
        infer_type: Maps `(owner_type, name)` to the attribute's type, or to None if it is absent.
        emit: Maps `(context, builder, owner_type, owner, name)` to the attribute's LLVM value.
    """

    def __init__(
        self, owner_class: type, infer_type: Callable[[Any, str], Any], emit: Callable[..., Any]
    ) -> None:
        self._owner_class = owner_class
        self._infer_type = infer_type
        self._emit = emit
        self._declared_names: set[str] = set()
        if USES_PRIVATE_API:
            members = {"key": owner_class, "generic_resolve": staticmethod(infer_type)}
            extending.infer_getattr(type("Attributes", (AttributeTemplate,), members))
            extending.lower_getattr_generic(owner_class)(emit)

    def declare_names(self, names: Iterable[str]) -> None:
        """Declare attribute names. The public interface compiles one getter for each."""
        if not USES_PRIVATE_API:
            for name in set(names) - self._declared_names:
                self._declared_names.add(name)
                self._overload_attribute(name)

    def _overload_attribute(self, name: str) -> None:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return self._emit(context, builder, signature.args[0], values[0], name)

        def infer_signature(typing_context: Any, owner: Any) -> Any:
            return self._infer_type(owner, name)(owner), emit

        def select_getter(owner):  # type: ignore[no-untyped-def]
            # Numba requires the same signature, annotations included, as the getter's.
            return None if self._infer_type(owner, name) is None else lambda owner: load(owner)

        load = extending.intrinsic(infer_signature)
        extending.overload_attribute(self._owner_class, name)(select_getter)
