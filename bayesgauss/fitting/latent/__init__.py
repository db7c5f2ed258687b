"""Fit transforms, components, tails, missing values and unknown labels, on the host."""
