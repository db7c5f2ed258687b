"""The timer, the memory sampler, the report format and the command line of the benchmarks."""

import argparse
import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence

import pandas as pd
import psutil
from scipy.stats import gmean

IDLE_SECONDS = 0.12  # for the previous library's spin-waiting threads to sleep
ROUND_COUNT = 3
MIN_ROUND_SECONDS = 0.05  # a fast call is repeated for this long in each round
BUDGET_SECONDS = 1.0  # a call skips the remaining rounds once its repeats have taken this long


def time_call[Result](
    call: Callable[[], Result], clock: Callable[[], float] = time.perf_counter
) -> tuple[float, Result]:
    """Return the duration of one call in seconds, and its result."""
    start = clock()
    result = call()
    return clock() - start, result


def time_calls(calls: dict[str, Callable], budget_seconds: float = BUDGET_SECONDS) -> pd.DataFrame:
    """Return, by name, each call's ``first`` and minimum ``warm`` time in ms, and its ``result``.

    The calls are interleaved in rounds, so that a change in the machine's load affects them all.
    """
    first_calls = {name: time_call(call) for name, call in calls.items()}
    warm_seconds = {name: [] for name in calls}
    for _ in range(ROUND_COUNT):
        for name, call in calls.items():
            if sum(warm_seconds[name]) > budget_seconds:
                continue
            time.sleep(IDLE_SECONDS)
            deadline = time.perf_counter() + MIN_ROUND_SECONDS
            while time.perf_counter() < deadline:
                warm_seconds[name].append(time_call(call)[0])
    records = [
        (1e3 * seconds, 1e3 * min(warm_seconds[name]), result)
        for name, (seconds, result) in first_calls.items()
    ]
    return pd.DataFrame(records, list(calls), ["first", "warm", "result"])


def sample_peak_memory(process: psutil.Process, is_running: Callable[[], bool]) -> float:
    """Return the peak resident memory of ``process`` in MB, sampled while ``is_running()``."""
    peak_bytes = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while is_running():
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)
    return peak_bytes / 1e6


def print_table(title: str, rows: dict) -> pd.DataFrame:
    """Print and return a table, and summarise its ratio columns, whose names start with "×"."""
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(f"\n## {title}\n{table.to_string(float_format='{:.4g}'.format)}")
    print_ratios(table.filter(regex="^×"))
    return table


def print_ratios(ratios: pd.DataFrame, subset_name: str = "") -> None:
    """Print the geometric mean and the range of each column."""
    for name, column in ratios.items():
        if len(values := column.dropna()):
            print(
                f"{name}{subset_name and f' ({subset_name})'}: geometric mean {gmean(values):.2f}, "
                f"min {values.min():.2f}, max {values.max():.2f}, of {len(values)}"
            )


def run_sections(
    parser: argparse.ArgumentParser,
    default_sections: Sequence[Callable],
    optional_sections: Sequence[Callable] = (),
) -> None:
    """Call the sections that the command line names, passing the other options as keywords.

    Each runs in a fresh process, so its first calls reuse no other section's compilations. The
    exit status is 1 if any section fails.
    """
    sections = {
        section.__name__.removeprefix("benchmark_"): section
        for section in (*default_sections, *optional_sections)
    }
    default_names = list(sections)[: len(default_sections)]
    parser.add_argument(
        "sections", nargs="*", choices=sections, help=f"default: {' '.join(default_names)}"
    )
    options = vars(parser.parse_args())
    failed_names = []
    for name in options.pop("sections") or default_names:
        process = multiprocessing.get_context("spawn").Process(
            target=sections[name], kwargs=options
        )
        process.start()
        print(f"({name} took {time_call(process.join)[0]:.0f} s)", flush=True)
        if process.exitcode:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"Failed sections: {', '.join(failed_names)}")
