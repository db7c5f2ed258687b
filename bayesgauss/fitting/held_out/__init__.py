"""Scores of rows under models that learned nothing from them, and what they calibrate."""
