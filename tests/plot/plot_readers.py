"""Read the plotted values back from Matplotlib axes."""

import io

import numpy as np
from matplotlib.collections import LineCollection, PathCollection


def get_image_values(ax):
    """Return the (N, 2) grid points of the image, and their values."""
    (image,) = ax.images
    assert image.origin == "lower"
    left, right, bottom, top = image.get_extent()
    centers = [np.linspace(a, b, 401)[1::2] for a, b in [(left, right), (bottom, top)]]
    values = np.asarray(image.get_array())
    return np.stack(np.meshgrid(*centers), -1).reshape(-1, 2), values.reshape(200**2, -1).squeeze()


def get_boundaries(ax):
    layers = [each for each in ax.collections if isinstance(each, LineCollection)]
    return [np.vstack(layer.get_segments()) for layer in layers]


def get_points(ax):
    """Return the (n, 2) points of each class that has any."""
    layers = [each for each in ax.collections if isinstance(each, PathCollection)]
    return [np.asarray(layer.get_offsets()) for layer in layers]


def get_legend_texts(ax):
    ax.figure.savefig(io.StringIO(), format="svg")  # fails on text that is read as mathematics
    return [text.get_text() for text in ax.get_legend().get_texts()]
