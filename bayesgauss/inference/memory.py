"""Reject a request that would not fit in memory, before allocating anything."""

from collections.abc import Mapping
from numbers import Real
from pathlib import Path

import psutil

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")  # psutil sees only the whole machine


def _get_default_limit() -> float:
    """Return half of the free memory in GB: ArviZ's functions copy what they work on."""
    free = psutil.virtual_memory().available
    limit_path = _CGROUP_DIRECTORY / "memory.max"
    if limit_path.exists() and (limit := limit_path.read_text().strip()).isdigit():
        free = min(free, max(0, int(limit) - _read_container_usage()))
    return free / 2e9


def _read_container_usage() -> int:
    """Return the bytes that the container uses, less the file cache that Linux can reclaim."""
    counters = dict(map(str.split, (_CGROUP_DIRECTORY / "memory.stat").read_text().splitlines()))
    cache_size = int(counters["active_file"]) + int(counters["inactive_file"])
    return int((_CGROUP_DIRECTORY / "memory.current").read_text()) - cache_size


def validate_memory(element_counts: Mapping[tuple[str, str], float], max_gb: float | None) -> None:
    """Raise ``ValueError`` if float64 counts, keyed by (purpose, remedy), exceed ``max_gb``."""
    if max_gb is not None and not (isinstance(max_gb, Real) and max_gb > 0):
        raise ValueError(f"max_gb is {max_gb!r}. Pass a positive number of gigabytes, or None.")
    limit = max_gb or _get_default_limit()
    total = 8e-9 * sum(element_counts.values())
    if total > limit:
        (purpose, remedy), max_count = max(element_counts.items(), key=lambda item: item[1])
        raise ValueError(
            f"This needs {total:,.2f} GB of memory, over the limit of {limit:,.2f} GB (max_gb, by "
            f"default half of what is free); {8e-9 * max_count:,.2f} GB is for {purpose}. {remedy}."
        )
