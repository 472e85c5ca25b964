"""A user's function: its name in the table, its results as Arrow, and whose fault an error is."""

import errno
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from ._batches import Batch

Function: TypeAlias = Callable[[Batch], object] | type | functools.partial[Any]
"""A function of a batch, or a class whose instances are."""

_DEPTH, _WIDTH = 4, 64
_LOCAL_ERRNOS = {errno.EINTR, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE}
# PyTorch, ONNX Runtime, TensorFlow and JAX raise no MemoryError. After a CUDA error all calls fail.
_LOCAL_WORDS = (
    "out of memory",
    "outofmemory",
    "allocate memory",
    "bad_alloc",
    "resource_exhausted",
    "resourceexhausted",
    "cuda error",
)


class WrongResult(Exception):
    """What the function gave would be wrong for any rows."""


def is_class(function: Function) -> bool:
    return isinstance(function.func if isinstance(function, functools.partial) else function, type)


def name_of(function: Function) -> str:
    """A name that differs between functions which may give different columns.

    With a name that it knows, the table tells which rows are due before any call. A new name costs
    one call, so this hashes whatever a column's name may be made from.
    """
    inner = function.func if isinstance(function, functools.partial) else function
    words = repr(list(_words(function, _DEPTH))).encode()
    name = getattr(inner, "__qualname__", type(inner).__qualname__)
    return f"{name}-{hashlib.sha256(words).hexdigest()[:16]}"


def _words(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, str | int | float):
        yield value
    elif depth:
        for part in _parts(value):
            yield from _words(part, depth - 1)


def _parts(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        code, cells = value.__code__, []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                cells.append(cell.cell_contents)
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        codes = list(_codes(code))
        named = [value.__globals__.get(name) for it in codes for name in it.co_names]
        return [*(constant for it in codes for constant in it.co_consts), *defaults, *cells, *named]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict):
        return [*value, *value.values()] if len(value) <= _WIDTH else []
    if isinstance(value, list | tuple):
        return list(value) if len(value) <= _WIDTH else []
    if isinstance(value, ModuleType) or not hasattr(value, "__dict__"):
        return []
    return [*vars(value).values(), *([] if isinstance(value, type) else [type(value)])]


def _codes(code: CodeType) -> Iterator[CodeType]:
    """The code of a function, and of the comprehensions and functions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def is_local_fault(error: BaseException | None) -> bool:
    """Whether an interrupt or this machine is the cause, and no row."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # A ValueError or a KeyError may quote a row's own text.
        text = f"{type(error).__name__} {error}".lower()
        may_quote = isinstance(error, ValueError | LookupError | AssertionError)
        if (
            isinstance(error, MemoryError | KeyboardInterrupt | SystemExit)
            or (isinstance(error, OSError) and error.errno in _LOCAL_ERRNOS)
            or (not may_quote and any(words in text for words in _LOCAL_WORDS))
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


def call(function: Callable[[Batch], object], batch: Batch) -> Any:
    """The columns that the function makes of the batch, as an Arrow stream in a buffer."""
    import pyarrow

    given, rows = dict(batch), len(next(iter(batch.values())))
    result: Any = function(batch)
    if hasattr(result, "__arrow_c_stream__") and hasattr(result, "columns"):
        # pandas would add its index as a column.
        frame = pyarrow.table(dict(result.items()) if hasattr(result, "iloc") else result)
        result = {name: frame[name].combine_chunks() for name in frame.column_names}
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise WrongResult(
            f"it gave {type(result).__name__}; give a dict of columns by name, such as "
            "{'score': scores}"
        )
    columns = {}
    for name, values in result.items():
        # Users of Ray Data add their columns to the batch, and give that back.
        if name in given and values is given[name]:
            continue
        values = _on_cpu(values)
        is_sized = hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping)
        if not is_sized or len(values) != rows:
            found = f"{len(values)} values" if is_sized else f"one {type(values).__name__}"
            raise WrongResult(f"it gave {found} as {name!r} for {rows} rows; give one for each")
        columns[name] = _array(pyarrow, values)
    if not columns:
        raise WrongResult("it gave no new column")
    values, stream = pyarrow.record_batch(columns), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(stream, values.schema) as writer:
        writer.write_batch(values)
    return stream.getvalue()


def _on_cpu(value: Any) -> Any:
    """A tensor as a NumPy array, or as a number if it has no dimension. All else stays."""
    if hasattr(value, "detach"):
        is_half = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_half else value).numpy(force=True)
    elif hasattr(value, "__dlpack__") and hasattr(value, "ndim"):
        value = value.__array__()
    else:
        return value
    value = value.astype("float32") if value.dtype.name.endswith("float16") else value
    return value if value.ndim else value[()]


def _array(pyarrow: Any, values: Any) -> Any:
    if isinstance(values, pyarrow.ChunkedArray):
        return values.combine_chunks()
    if getattr(values, "ndim", 1) > 1 and values.size:
        array = pyarrow.array(values.ravel())
        for length in reversed(values.shape[1:]):
            array = pyarrow.FixedSizeListArray.from_arrays(array, length)
        return array
    is_list = isinstance(values, list | tuple) or getattr(values, "ndim", 1) > 1
    if is_list and any(hasattr(kind, "ndim") for kind in set(map(type, values))):
        values = [it.tolist() if getattr(it, "ndim", 0) > 1 else it for it in map(_on_cpu, values)]
    return pyarrow.array(values)
