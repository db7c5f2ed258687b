"""A progress bar that appears only once a loop has proved to be long."""

import sys
from collections.abc import Iterable

DELAY_SECONDS = 3.0


def track_progress[Item](items: Iterable[Item], description: str) -> Iterable[Item]:
    """Yield ``items``, with a bar on a terminal or in a notebook after ``DELAY_SECONDS``."""
    if "ipykernel" not in sys.modules and not sys.stderr.isatty():
        return items
    from tqdm import tqdm  # only where a bar can appear

    return tqdm(items, description, leave=False, delay=DELAY_SECONDS)
