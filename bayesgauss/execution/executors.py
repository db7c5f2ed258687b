"""``map_rows`` and its three executors, which are chosen from the array's type and shape alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from bayesgauss.backend import Array, get_backend, is_jax_array, map_leaves
from bayesgauss.backend.compilation import (
    Kernel,
    Operand,
    can_compile,
    compile_kernel,
    copy_to_host,
    device_reduction,
    enable_float64,
    get_signature,
    run_on_device,
)
from bayesgauss.data.rows import round_up_to_power_of_two, take_rows
from bayesgauss.execution.threads import THREAD_COUNT, run_tasks

MIN_COMPILED_ROWS = 8192
_EAGER_CHUNK_ELEMENTS = 2**17
_MAX_CHUNK_ELEMENTS = 2**23
_MIN_THREADED_ELEMENTS = 2**18  # less work takes no longer than waking the threads
_DEVICE_TILE_ELEMENTS = 2**28
_MIN_DEVICE_SUBSET_ROWS = 1024


class RowCost(NamedTuple):
    """What a kernel needs for each row."""

    element_count: int  # in its largest temporary
    min_chunk_rows: int = 1  # rows that repay reading the model from memory
    tile_rows: int = 0  # rows whose compiled temporaries fit the cache; 0 if NumPy is as fast
    device_element_count: int = 0  # in its largest temporary on a device, if that is larger


def select_executor(
    X: Array, row_count: int, cost: RowCost
) -> Literal["eager", "chunked", "device"]:
    if is_jax_array(X):
        return "device"
    is_compiled = cost.tile_rows and row_count >= MIN_COMPILED_ROWS and can_compile()
    return "chunked" if is_compiled else "eager"


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Extend to ``row_count`` rows with copies of the first."""
    if len(array) == row_count:
        return array
    padded = np.empty((row_count, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    padded[len(array) :] = array[0]
    return padded


def _find_failures(result: Array) -> Array:
    """Mark the rows for which a kernel returned NaN or a negative integer."""
    index: list = [slice(None), *[0] * (result.ndim - 1)]
    marker = result[tuple(index)]
    return marker != marker if result.dtype.kind == "f" else marker < 0


def _apply_in_tiles(kernel: Kernel, tile_rows: int, operand: Any, *rows: Any) -> Array:
    import jax

    xp = get_backend(rows[0])
    row_count = len(rows[0])
    if row_count <= 2 * tile_rows:
        return kernel(operand, *rows)

    def split_tiles(array: Array) -> Array:
        padding = [(0, -row_count % tile_rows)] + [(0, 0)] * (array.ndim - 1)
        return xp.pad(array, padding).reshape(-1, tile_rows, *array.shape[1:])

    result = jax.lax.map(lambda tile: kernel(operand, *tile), map_leaves(split_tiles, rows))
    return result.reshape(-1, *result.shape[2:])[:row_count]


def _apply_on_device(
    kernel: Kernel, tile_rows: int, dtype: str | None, operand: Any, rows: tuple, subset: Any
) -> tuple[Array, Array | np.bool]:
    """Given a ``subset``, write the results of the rows at its indices into its output."""
    X, *extras = rows if subset is None else map_leaves(lambda array: array[subset[0]], rows)
    X = X if X.dtype in ("float32", "float64") else X.astype("float64")
    result = _apply_in_tiles(kernel, tile_rows, operand, X, *extras)
    has_failed = _find_failures(result).any()
    result = result.astype(dtype or result.dtype)
    return result if subset is None else subset[1].at[subset[0]].set(result), has_failed


def _map_on_device(
    kernel: Kernel,
    operand: Operand,
    rows: tuple,
    cost: RowCost,
    dtype: str | None,
    indices: Integer[np.ndarray, " n"] | None,
    output: Array | None,
) -> tuple[Array, Integer[np.ndarray, "..."]]:
    tile_rows = max(1, _DEVICE_TILE_ELEMENTS // max(cost.element_count, cost.device_element_count))
    subset = None
    if indices is not None:  # padded, so that few sizes are compiled
        size = round_up_to_power_of_two(max(len(indices), _MIN_DEVICE_SUBSET_ROWS))
        subset = pad_rows(indices, min(size, len(rows[0]))), output
    tiled = Kernel(_apply_on_device, (kernel, tile_rows, dtype))
    result, has_failed = run_on_device(tiled, operand.device, rows, subset)
    if not copy_to_host(has_failed):
        return result, np.empty(0, int)
    is_failed = device_reduction(_find_failures)(result)
    return result, np.flatnonzero(is_failed) if indices is None else indices[is_failed[indices]]


def map_rows(
    kernel: Kernel,
    operand: Operand,
    X: Float[Array, "N D"],
    *extras: Any,
    cost: RowCost,
    dtype: str | None = None,
    indices: Integer[np.ndarray, " n"] | None = None,
    output: Array | None = None,
) -> tuple[Array, Integer[np.ndarray, "..."]]:
    """Apply ``kernel(operand, X, *extras)``, which maps rows to rows, in bounded memory.

    ``extras`` are pytrees with a leading row axis. Given ``indices``, only those rows are computed,
    and written into ``output``. Returns the result, and the rows that the kernel marked as failed
    by NaN or a negative integer.
    """
    row_count = len(X if indices is None else indices)
    executor = select_executor(X, row_count, cost)
    if executor == "device":
        return _map_on_device(kernel, operand, (X, *extras), cost, dtype, indices, output)

    max_rows = max(1, _MAX_CHUNK_ELEMENTS // cost.element_count)
    chunk_rows = min(
        max_rows, max(cost.min_chunk_rows, _EAGER_CHUNK_ELEMENTS // cost.element_count)
    )
    if executor == "eager" and row_count <= chunk_rows and indices is None:
        result = kernel(operand.host, take_rows(X, slice(None)), *extras)
        result = np.ascontiguousarray(result, dtype)
        return result, _find_failures(result).nonzero()[0]

    def take_chunk(part: Any) -> tuple[Any, ...]:
        return take_rows(X, part), *map_leaves(lambda extra: extra[part], extras)

    if output is None:
        if kernel not in operand.empty_results:
            operand.empty_results[kernel] = kernel(operand.host, *take_chunk(slice(0)))
        empty = operand.empty_results[kernel]
        output = np.empty((len(X), *empty.shape[1:]), dtype or empty.dtype)
    if executor == "eager":
        # Equal chunks, and as many for each thread.
        chunk_count = THREAD_COUNT * -(-row_count // (chunk_rows * THREAD_COUNT))
        chunk_rows = chunk_rows if row_count <= chunk_rows else -(-row_count // chunk_count)
        compute: Callable[..., Array] = lambda *chunk: kernel(operand.host, *chunk)  # noqa: E731
    else:
        chunk_rows, compute = _compile_for_chunks(
            kernel, operand, take_chunk(slice(0)), row_count, cost
        )

    def fill_chunk(start: int) -> np.ndarray:
        chunk = slice(start, start + chunk_rows)
        part = chunk if indices is None else indices[chunk]
        output[part] = result = compute(*take_chunk(part))
        [failed] = _find_failures(result).nonzero()
        return start + failed if indices is None else indices[start + failed]

    starts = range(0, row_count, chunk_rows)
    failed = run_tasks(fill_chunk, starts, oversubscribe=executor == "chunked")
    return output, np.concatenate([np.empty(0, int), *failed])


def _compile_for_chunks(
    kernel: Kernel, operand: Operand, empty_chunk: tuple, row_count: int, cost: RowCost
) -> tuple[int, Callable[..., np.ndarray]]:
    """Choose among at most six chunk sizes, so that few shapes are ever compiled."""
    work = row_count * max(cost.element_count, cost.device_element_count)
    chunk_count = 1 if work < _MIN_THREADED_ELEMENTS else 3 * THREAD_COUNT
    chunk_rows = round_up_to_power_of_two(row_count / chunk_count)
    chunk_rows = min(max(chunk_rows, cost.tile_rows), 32 * cost.tile_rows)
    template = map_leaves(
        lambda array: np.empty((chunk_rows, *array.shape[1:]), array.dtype), empty_chunk
    )
    with enable_float64():
        tiled = Kernel(_apply_in_tiles, (kernel, cost.tile_rows))
        program = compile_kernel(
            tiled, operand.signature, *map(get_signature, template), chunked=True
        )

    def compute_chunk(*chunk: Any) -> np.ndarray:
        with enable_float64():
            padded = map_leaves(lambda array: pad_rows(array, chunk_rows), chunk)
            return np.asarray(program(operand.device, *padded))[: len(chunk[0])]

    return chunk_rows, compute_chunk
