"""The maths, for either backend. Inputs are trusted; validation happens at the public edge.

Shapes use N rows, D features, K classes, M components (K unless classes are mixtures) and C
covariances (M, or 1 when shared). Scores are laid out (K, N), so that rows lie on the vector axis.
"""
