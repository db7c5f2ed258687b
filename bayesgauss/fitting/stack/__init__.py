"""Fit candidate members, and weight them by held-out log loss."""
