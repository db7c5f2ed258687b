"""From rows to a ``FitResult``: statistics, EM, the prior search, calibration and stacking."""
