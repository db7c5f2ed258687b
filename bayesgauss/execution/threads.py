"""The worker threads, and the BLAS threads that would compete with them."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import batched, chain

import numpy as np
from threadpoolctl import ThreadpoolController

# Python 3.12 has no process_cpu_count.
THREAD_COUNT = min(8, getattr(os, "process_cpu_count", os.cpu_count)() or 1)


@cache
def _get_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return a process's workers; a forked child inherits none that run."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix=__name__)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _set_blas_limit(enabled: bool) -> AbstractContextManager[object]:
    return _get_blas_controller().limit(limits=1) if enabled else nullcontext()


@contextmanager
def limit_blas_threads(enabled: bool = True) -> Iterator[bool]:
    """Keep BLAS to one thread: its own slow small products, then spin on cores that we need.

    The limit may be process-wide, and only the thread that set it can restore it. So only the main
    thread sets it; a caller on another thread manages its own parallelism. Yields True if set.
    """
    enabled = enabled and threading.current_thread() is threading.main_thread()
    with _set_blas_limit(enabled):
        yield enabled


def run_tasks[Item, Result](
    task: Callable[[Item], Result],
    items: Sequence[Item],
    threaded: bool = True,
    oversubscribe: bool = False,
) -> list[Result]:
    """Apply ``task`` to each item, on worker threads if ``threaded``.

    With ``oversubscribe`` each core has two threads, so that one runs while the other waits.
    """
    # A worker that waited on the pool for further work could wait for itself.
    # And the pool takes no work once the interpreter is shutting down.
    threaded = threaded and len(items) > 1 and threading.main_thread().is_alive()
    if not threaded or threading.current_thread().name.startswith(__name__):
        return [task(item) for item in items]
    pool = _get_pool(os.getpid(), 2 * THREAD_COUNT if oversubscribe else THREAD_COUNT)
    batches = batched(items, max(1, min(16, len(items) // (8 * THREAD_COUNT))))
    with limit_blas_threads(not oversubscribe) as is_limited:

        def run_batch(batch: Sequence[Item]) -> list[Result]:
            # MKL and OpenMP builds of OpenBLAS have a limit for each thread.
            with np.errstate(all="ignore"), _set_blas_limit(is_limited):
                return [task(item) for item in batch]

        return list(chain.from_iterable(pool.map(run_batch, batches)))
