"""What a fitted model says about its features: canonical coordinates, tests and summaries."""
