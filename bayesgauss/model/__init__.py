"""Fitted models, and the scoring of rows under them."""
