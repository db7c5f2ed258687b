"""Gaussian classifiers: maximum likelihood in JAX, beside a Bayesian one in NumPyro."""

# Names load on first use, so that nobody waits for libraries they do not need.
import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
