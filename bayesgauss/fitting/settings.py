"""An estimator's validated parameters, as far as fitting needs them."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from bayesgauss.core.conjugate import NIW, EstimationMethod


class Settings(NamedTuple):
    covariance_type: str = "full"
    method: EstimationMethod = "likelihood"
    prior: NIW | Literal["auto"] | None = None
    class_prior: Any = None  # as the user gave it; it is validated once the classes are known
    calibrate: bool = False
    dtype: str = "float64"
    keeps_isolated_values: bool = False

    @property
    def has_automatic_prior(self) -> bool:
        return isinstance(self.prior, str)

    @property
    def is_tuned(self) -> bool:
        return self.calibrate or self.has_automatic_prior
