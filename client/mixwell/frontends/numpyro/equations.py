"""What the translator needs of JAX's equations, across the releases that lay them out differently."""

import functools
import importlib.util
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from mixwell.modeling.refusals import Frames, Place, frames_of, user_line


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return os.path.dirname(spec.origin) + os.sep


HIGH_LEVEL = "call_hi_primitive"  # a function that newer releases keep whole, such as searchsorted
CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "checkpoint",
    "remat2",
    HIGH_LEVEL,
)
JAX, NUMPYRO, PANDAS = map(_folder_of, ("jax", "numpyro", "pandas"))
_LIBRARIES = JAX, NUMPYRO, PANDAS, os.path.join(os.path.dirname(os.__file__), "contextlib")
_MODEL_CALLERS = tuple(
    os.path.join(os.path.dirname(__file__), name) for name in ("model", "outputs", "reference")
)
_TYPED_IN = ("<string", "<stdin", "<ipython")  # any other "<...>" is generated code


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def opened(jaxpr: Any) -> tuple[Any, dict[Any, Any]]:
    """A jaxpr, closed or not, and its constants by variable."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, dict(zip(inner.constvars, map(on_host, getattr(jaxpr, "consts", ())), strict=True))


def on_host(x: Any) -> Any:
    """Random keys have no NumPy form."""
    return x if jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.extended) else np.asarray(x)


def value_of(atom: Any, values: dict[Any, Any]) -> Any:
    return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]


def needed(equations: Sequence[Any], outputs: Iterable[Any], given: Iterable[Any] = ()) -> tuple[list, set]:
    """The equations that the outputs depend on, in order, and every variable that is read."""
    live, kept, settled = set(variables(outputs)), [], set(given)
    for equation in reversed(equations):
        if any(x in live and x not in settled for x in equation.outvars):
            kept.append(equation)
            live.update(variables(equation.invars))
    return kept[::-1], live


def nested(equations: Iterable[Any]) -> Iterator[Any]:
    """These equations, and all that are inside them."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from nested(inner.eqns)


def called(equation: Any) -> Any:
    """The jaxpr of one of the CALLS."""
    if equation.primitive.name == HIGH_LEVEL:
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        return jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def bind(equation: Any, *inputs: Any) -> list[Any]:
    """Let JAX run an equation."""
    params = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    results = equation.primitive.bind(*functions, *inputs, **params)
    return list(results) if equation.primitive.multiple_results else [results]


def run(equations: Sequence[Any], values: dict[Any, Any], outputs: Sequence[Any]) -> list[Any]:
    """Let JAX run equations, whose results join `values`."""
    for equation in equations:
        results = bind(equation, *(value_of(atom, values) for atom in equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return [value_of(atom, values) for atom in outputs]


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carries."""
    if "ft_in" not in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carries, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carries)


def source_of(jaxpr: Any) -> tuple[str, str]:
    """The name of the function that was traced, and its file and line."""
    name, _, place = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info.partition(" at ")
    return name, place


def library_function(jaxpr: Any) -> str:
    """The name of the function that was traced, if it is JAX's own."""
    name, place = source_of(jaxpr)
    return name.lstrip("_") if place.startswith(JAX) else ""


def callers(equation: Any) -> Frames:
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    return [(frame.file_name, frame.line_num) for frame in frames]


def locate(frames: Frames) -> Place:
    """The innermost line of the model itself, and never that of the call to `from_numpyro`."""
    inside = itertools.takewhile(lambda frame: not frame[0].startswith(_MODEL_CALLERS), frames)
    written = ((path, line) for path, line in inside if path[:1] != "<" or path.startswith(_TYPED_IN))
    return user_line(written, _LIBRARIES)


def explain(error: Exception) -> str:
    problem = str(error).strip().partition("\n")[0][:400]
    in_pandas = any(path.startswith(PANDAS) for path, _ in frames_of(error))
    if in_pandas and "Tracer" in type(error).__name__ + problem:
        return f"{problem} Give the model pandas data as arrays, with .to_numpy()"
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerArrayConversionError):
        return f"{problem} Use jax.numpy on parameters, and jnp.where in place of `if`"
    return problem
