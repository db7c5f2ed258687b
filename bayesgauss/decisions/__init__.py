"""Decisions by cost, prediction sets, class frequencies and novelty detection."""
