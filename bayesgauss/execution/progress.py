"""A progress bar that appears only once a loop has proved to be long."""

import sys
from collections.abc import Iterable

from tqdm import tqdm

DELAY_SECONDS = 3.0


def track_progress[Item](items: Iterable[Item], description: str) -> Iterable[Item]:
    """Yield ``items``, with a bar on a terminal or in a notebook after ``DELAY_SECONDS``."""
    if "ipykernel" not in sys.modules and not sys.stderr.isatty():
        return items
    return tqdm(items, description, leave=False, delay=DELAY_SECONDS)
