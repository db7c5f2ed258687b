"""NumPyro models, posterior draws as ArviZ objects, and the uncertainty of predictions."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
