"""The worker threads, and the BLAS threads that would compete with them."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import batched, chain

import numpy as np
from threadpoolctl import ThreadpoolController

_CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREAD_COUNT = min(8, _CORE_COUNT or 1)


@cache
def _get_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return a process's workers; a forked child inherits none that run."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix=__name__)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads(enabled: bool = True) -> Iterator[None]:
    """Keep BLAS to one thread: its own slow small products, then spin on cores that we need.

    The limit is process-wide, and only the thread that set it can restore it. So only the main
    thread sets it; a caller on another thread manages its own parallelism.
    """
    if not enabled or threading.current_thread() is not threading.main_thread():
        yield
        return
    with _get_blas_controller().limit(limits=1):
        yield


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
    pool = _get_pool(os.getpid(), THREAD_COUNT * (1 + oversubscribe))
    batches = batched(items, max(1, min(16, len(items) // (8 * THREAD_COUNT))))
    run_batch = np.errstate(all="ignore")(lambda batch: [task(item) for item in batch])
    with limit_blas_threads(not oversubscribe):
        return list(chain.from_iterable(pool.map(run_batch, batches)))
