"""The discriminant: a fitted classifier as a small pytree."""

from __future__ import annotations

from jaxtyping import Bool, Float, Integer

from bayesgauss.backend import Array, get_backend, pytree, static
from bayesgauss.core.features import FeatureMap
from bayesgauss.core.structure import Matrices, Structured, get_diagonal

MAX_FLOAT32_OFFSET = 2**14  # standard deviations from zero, where rounding moves a row by 0.001
_MIN_LOG_ODDS = -80.0  # changes no sum that includes 1, and exp is slow where it underflows


@pytree
class Discriminant(Structured):
    """Class priors and class densities, made of Gaussian or Student-t components.

    There are M components, one for each of the K classes unless ``component_class`` is given.
    Component m has the scale matrix ``spread[m] * inverse(Wᵀ W)``, with W its whitener.

    Attributes
    ----------
    log_prior : (K,)
        Log class probabilities, up to a constant.
    mean : (M, D)
    whitener : (M, D, D) if full, (1, D, D) if tied or low-rank, otherwise (M, D)
        Inverse lower Cholesky factors, or reciprocal standard deviations. Zero for an ignored
        feature.
    spread : (M,)
        The scale factor; one for a Gaussian with its own whitener.
    df : (M,) or None
        Student-t degrees of freedom; None for a Gaussian. A diagonal Student-t is a product of
        univariate ones.
    temperature : ()
        Divides the class log-densities; one unless calibrated.
    correction : (M, R, D) or None
        In the low-rank form, U in the scale matrix ``spread * inverse(Wᵀ (I − UᵀU) W)``.
    component_class, log_weight : (M,) or None
        For a mixture, each component's class, ascending, and its log probability in that class.
    features : FeatureMap or None
        Transforms and categorical columns.
    level_log_probability : (K, L) or None
        The log probability of each categorical level in each class.
    requires_x64 : bool
        Whether the means are too far from zero, for their variance, to be held in float32.
    adapts_temperature : bool
        Whether the temperature falls with the number of observed values, to 1 for a single one.
    """

    log_prior: Float[Array, " K"]
    mean: Float[Array, "M D"]
    whitener: Matrices
    spread: Float[Array, " M"]
    df: Float[Array, " M"] | None
    temperature: Float[Array, ""]
    covariance_type: str = static()
    correction: Float[Array, "M R D"] | None = None
    component_class: Integer[Array, " M"] | None = None
    log_weight: Float[Array, " M"] | None = None
    features: FeatureMap | None = None
    level_log_probability: Float[Array, "K L"] | None = None
    requires_x64: bool = static(False)
    adapts_temperature: bool = static(False)

    @property
    def active(self) -> Bool[Array, " D"]:
        """Mask of the features in use."""
        return get_diagonal(self.whitener)[0] != 0

    @property
    def column_count(self) -> int:
        """The number of columns in a row, before any indicators are appended."""
        return self.mean.shape[-1] if self.features is None else len(self.features.level_counts)

    @property
    def indicator_count(self) -> int:
        return max(0, self.mean.shape[-1] - self.column_count)


@pytree
class StackedDiscriminant:
    """Class priors, and a weighted sum of several discriminants' class log-densities.

    Attributes
    ----------
    log_prior : (K,)
    members : tuple of Discriminant
        The first provides densities and samples, which the weighted sum does not have.
    weights : (J,)
        Of the members' log-densities of a complete row, so they include the temperatures.
    min_likelihood_ratio : (K,) or None
        The least ratio of each class's likelihood to the largest, in the class probabilities.
    class_offset : (K,) or None
        Added to the weighted sum, which is not normalised, in proportion to the observed values.
    """

    log_prior: Float[Array, " K"]
    members: tuple[Discriminant, ...]
    weights: Float[Array, " J"]
    min_likelihood_ratio: Float[Array, " K"] | None = None
    class_offset: Float[Array, " K"] | None = None


def get_members(discriminant: Discriminant | StackedDiscriminant) -> tuple[Discriminant, ...]:
    return (
        discriminant.members if isinstance(discriminant, StackedDiscriminant) else (discriminant,)
    )


def compute_correction_log_determinant(correction: Float[Array, "M R D"]) -> Float[Array, " M"]:
    """Return −log det(I − UᵀU). The rows of each U are orthogonal."""
    xp = get_backend(correction)
    return -xp.log1p(-xp.square(correction).sum(2)).sum(1)


def sum_components(
    scores: Float[Array, "M ..."], component_class: Integer[Array, " M"], class_count: int
) -> Float[Array, "K ..."]:
    """Return the log-sum-exp of each class's components."""
    xp = get_backend(scores)
    largest = xp.stop_gradient(xp.reduce_segments("max", scores, component_class, class_count))
    shifted = xp.where(largest == -xp.inf, 0, -largest)[component_class]
    shifted += scores
    odds = xp.apply_in_place("exp", xp.apply_in_place("maximum", shifted, _MIN_LOG_ODDS))
    return largest + xp.log(xp.reduce_segments("sum", odds, component_class, class_count))
