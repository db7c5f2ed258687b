"""What the classifiers with a Normal-Inverse-Wishart prior share."""

from __future__ import annotations

from typing import Any

from bayesgauss.backend import load_jax_backend
from bayesgauss.core.conjugate import NIW
from bayesgauss.core.shrinkage import Shrinkage
from bayesgauss.data.arguments import validate_boolean
from bayesgauss.estimators.base import BaseClassifier
from bayesgauss.estimators.streaming import StreamingClassifier
from bayesgauss.fitting.settings import Settings


class PosteriorClassifier(BaseClassifier):
    prior: Any
    calibrate: bool

    # Not in the base class, because a stack has no single set of components.
    means_ = StreamingClassifier.means_
    covariances_ = StreamingClassifier.covariances_

    def read_settings(self) -> Settings:
        settings = super().read_settings()
        if not isinstance(self.prior, NIW) and not (
            isinstance(self.prior, str) and self.prior == "auto"
        ):
            raise ValueError(f"prior is {self.prior!r}. Pass 'auto' or a bayesgauss.NIW.")
        calibrate = validate_boolean("calibrate", self.calibrate)
        prior: Any = self.prior
        return settings._replace(method="predictive", prior=prior, calibrate=calibrate)

    def sample_posterior(
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_weight: Any = None,
        method: str = "auto",
        model: str = "conjugate",
        draws: int = 1000,
        chains: int = 4,
        warmup: int = 500,
        target_accept: float = 0.8,
        predictive_draws: int = 0,
        log_likelihood: bool = True,
        progress_bar: bool = True,
        max_gb: float | None = None,
        random_state: Any = None,
    ) -> Any:
        """Draw the means, covariances and class probabilities, as an ArviZ object.

        Parameters
        ----------
        X, y, sample_weight : optional
            The training rows. They add the pointwise log-likelihood. They are required by the
            Student-t model, and if the fit had components, a finite ``tail_df``, missing values or
            unlabelled rows.
        method : {"auto", "exact", "gibbs", "nuts"}
            "auto" takes independent, exact draws where there is a closed form. After a fit with
            latent variables it runs a Gibbs sampler, which needs the conjugate model, integer
            weights and no groups. Otherwise it runs NUTS.
        model : {"conjugate", "hierarchical", "student_t"}
            This classifier's own model; one that learns a shared scale and how strongly classes
            shrink to it; or one with heavy tails, for data with outliers.
        draws, chains : int
            Draws per chain, and the number of chains.
        warmup, progress_bar
            Gibbs and NUTS only: the steps that each chain discards, and whether to show progress.
        target_accept : float
            NUTS only: the acceptance rate that its warm-up adapts to.
        predictive_draws : int
            Replicate the training rows from this many draws of each chain, and of the prior.
        log_likelihood : bool
            Whether to compute log p(x, y | θ) for every draw and row given.
        max_gb : float, optional
            Raise ``ValueError`` if more memory is needed. The default is half of what is free.
        random_state : int, Generator or RandomState, optional

        Returns
        -------
        xarray.DataTree
            Its ``posterior`` holds ``mean``, ``covariance`` (``scale`` if Student-t) and
            ``class_probability``, in the data's units after any transform, and without constant
            columns. A mixture adds ``component_weight``, and categorical features add
            ``level_probability``. Its ``prior`` holds the same unless the prior is improper. Pass
            it to ``bayesgauss.uncertainty``.

        Examples
        --------
        >>> import bayesgauss as bg
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> result = bg.BayesianGaussianClassifier().fit(X, y).sample_posterior(random_state=0)
        >>> result.posterior["mean"].shape
        (4, 1000, 3, 4)
        """
        from bayesgauss.inference.sampling import sample_posterior

        return sample_posterior(
            self._result,
            X,
            y,
            sample_weight=sample_weight,
            method=method,
            model=model,
            draws=draws,
            chains=chains,
            warmup=warmup,
            target_accept=target_accept,
            predictive_draws=predictive_draws,
            log_likelihood=log_likelihood,
            progress_bar=progress_bar,
            max_gb=max_gb,
            random_state=random_state,
        )

    @property
    def prior_(self) -> NIW:
        """The prior in use, in the units of the data after any transform."""
        model = self._result.best_member
        load_jax_backend()  # the result is a pytree
        prior = model.niw
        is_scalar = model.statistics.structure.form == "scalar"
        scale = float(prior.scale[0]) if is_scalar else prior.scale.copy()
        return NIW(prior.mean.copy(), float(prior.kappa), float(prior.df), scale)

    @property
    def shrinkage_(self) -> dict[str, Any]:
        """The settings that ``prior="auto"`` chose."""
        prior = self._result.best_member.prior
        if not isinstance(prior, Shrinkage):
            raise AttributeError("Only a model fitted with prior='auto' has shrinkage_.")
        target = "range" if prior.by_range else "variance"
        return {
            "strength": prior.strength,
            "diagonal_share": prior.diagonal_share,
            "target": target,
        }

    @property
    def log_evidence_(self) -> float:
        """log p(X, y) under ``prior_``; NaN if that is improper or the fit had latent variables."""
        return self._result.model.log_evidence

    @property
    def temperature_(self) -> float:
        """What the class log-densities are divided by; 1 unless calibrated."""
        return self._result.best_member.temperature
