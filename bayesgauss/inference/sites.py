"""Arrays of draws by site and by group, and their processing in blocks of bounded size.

Axes: S draws, N rows, K classes, M components (K unless a mixture), D numeric features that vary,
J categorical features with L levels in all, and C covariance matrices (1 if tied, else M). A stack
of matrices is (C, D, D) if dense, (C, D) if diagonal and (C, 1) if scalar.
"""

from collections.abc import Callable

import numpy as np

from bayesgauss.execution.threads import run_tasks

type Sites = dict[str, np.ndarray]  # the values of a model's sites, by name
type Draws = dict[tuple[str, str], np.ndarray]  # by ArviZ group and variable name
type RandomState = int | np.random.Generator | np.random.RandomState | None


def label_group(group: str, sites: Sites) -> Draws:
    return {(group, name): value for name, value in sites.items()}


def select_group(draws: Draws, group: str) -> Sites:
    return {name: value for (key, name), value in draws.items() if key == group}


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
