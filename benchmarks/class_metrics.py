"""Coverage and width of the intervals in ``summary().class_metrics``, in the tests' simulations.

Usage: PYTHONPATH=.:tests/interpretation python benchmarks/class_metrics.py [CASE ...]
"""

import sys

from class_metric_cases import CASES, METRICS, measure_coverage

REPEAT_COUNT = 200

if __name__ == "__main__":
    print("Lowest coverage over the classes, and mean width, of", ", ".join(METRICS))
    for name in sys.argv[1:] or CASES:
        coverage, width = measure_coverage(REPEAT_COUNT, **CASES[name])
        print(f"{name:15}", coverage.min(0).round(3), width.mean(0).round(2), flush=True)
