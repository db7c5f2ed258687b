"""Process many draws in blocks of bounded size."""

from collections.abc import Callable

import numpy as np

from bayesgauss.execution.threads import run_tasks


def compute_in_blocks[Key](
    compute: Callable[[slice], dict[Key, np.ndarray]],
    draw_count: int,
    elements_per_draw: int,
) -> dict[Key, np.ndarray]:
    """Concatenate the arrays of ``compute(block)`` along their leading axis of draws."""
    block_size = max(1, min(512, 2**18 // max(1, elements_per_draw)))  # independent of draw_count
    starts = range(0, draw_count, block_size)
    blocks = [slice(start, min(start + block_size, draw_count)) for start in starts]
    with np.errstate(all="ignore"):
        first = compute(blocks[0])
    joined = {key: np.empty((draw_count, *x.shape[1:])) for key, x in first.items()}

    def store_block(block: slice) -> None:
        for key, value in (compute(block) if block.start else first).items():
            joined[key][block] = value

    run_tasks(store_block, blocks)
    return joined
