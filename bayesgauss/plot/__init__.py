"""Plots. Each takes Matplotlib axes as ``ax``, or makes a figure, and returns the axes."""

from bayesgauss.plot.curves import reliability, roc_curves
from bayesgauss.plot.density import densities, density_image
from bayesgauss.plot.distances import mahalanobis_qq
from bayesgauss.plot.explanation import explanation
from bayesgauss.plot.intervals import probability_intervals
from bayesgauss.plot.projection import canonical
from bayesgauss.plot.regions import decision_regions
from bayesgauss.plot.scores import comparison, learning_curves
from bayesgauss.plot.selection import selection_path
from bayesgauss.plot.uncertainty import uncertainty_map

__all__ = [
    "canonical",
    "comparison",
    "decision_regions",
    "densities",
    "density_image",
    "explanation",
    "learning_curves",
    "mahalanobis_qq",
    "probability_intervals",
    "reliability",
    "roc_curves",
    "selection_path",
    "uncertainty_map",
]
