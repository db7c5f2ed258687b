"""A progress bar that appears only once a loop has proved to be long."""

import sys
import time
from collections.abc import Iterator, Sequence

DELAY_SECONDS = 3.0


def track_progress[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield ``items``, with a bar on a terminal or in a notebook after ``DELAY_SECONDS``."""
    deadline = time.monotonic() + DELAY_SECONDS
    for index, item in enumerate(items):
        if time.monotonic() >= deadline:
            from tqdm import tqdm

            # None hides the bar unless on a terminal. The default obeys TQDM_DISABLE.
            options = {} if "ipykernel" in sys.modules or sys.stderr.isatty() else {"disable": None}
            yield from tqdm(items[index:], description, len(items), False, initial=index, **options)
            return
        yield item
