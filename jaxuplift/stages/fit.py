"""`fit`: the estimator with nothing to tune, as the list of its stages."""

from typing import Any

from jax import Array

from jaxuplift.data.printing import progress_bar
from jaxuplift.data.sampling import seed_of
from jaxuplift.data.status import called_function, raise_on_failure
from jaxuplift.data.tables import Data, SeparateLabels, check_complete, sample_of
from jaxuplift.minimax.model import Model
from jaxuplift.numerics.tracing import is_transformed, without_gradient
from jaxuplift.numerics.values import local, xp
from jaxuplift.stages.all_rows import extend_to_all_rows
from jaxuplift.stages.doubts import warn_of_doubts
from jaxuplift.stages.model import model_of
from jaxuplift.stages.rows import FEWEST_ROWS, LEVER_SEED, CrossFit, Residualized, Tick
from jaxuplift.stages.uplift import outcome_range

_TICKS = 5  # of the progress bar: three while residualizing, the uplift, and the model


def fit(key: Array, data: Data, *, progress: bool = True) -> Model:
    """Estimate the uplift, choosing everything from the data.

    It turns the treatment side into rates, and those into a lever on the outcome rows. It then
    stacks several models of the uplift by their held-out loss, and rescales the result by
    instrumental variables. It warns where the uplift is not identified.

    It is pure, so it runs under `jit` and `vmap`. There nothing is printed or raised: read
    `.status`, and `.report.gap_z`, which is below 3 when the uplift is not identified. It has
    no gradient, but `fit_minimax` on the result's `.basis` has.

    The uplift of a yes/no treatment on an outcome of two values stays within their distance.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        progress: whether a long run shows a progress bar.

    Returns:
        A `Model`, for `predict` and `predict_interval`.

    >>> model = ju.fit(key, data)
    >>> error = ju.predict(model, draw.x_test) - draw.uplift_test
    >>> bool(np.sqrt(np.mean(error**2)) < 0.3)
    True
    """
    sample = sample_of(data)
    with progress_bar(progress, "fit", total=_TICKS) as bar:
        fitted = cross_fitted(key, data.with_progress(progress), bar.update)
        model = model_of(fitted, sample)
        raise_on_failure(model.status)
    if not is_transformed((key, data)):
        warn_of_doubts(fitted.residualized, sample)
    return model


def _stages(key: Array, data: Data, tick: Tick) -> CrossFit:
    """All of `fit` but the packaging. The method's pages follow the same order."""
    sample = data.sample
    design = sample.design

    # 1. The treatment side gives each population's rates π(x, k), and their errors.
    rates = sample.side.rates(LEVER_SEED, data)

    # 2. On the outcome rows, the lever d = π(x, k) - E[π | x] and the residual ỹ = y - E[y | x].
    #    Then E[ỹ | x, k] = dᵀu(x).
    residualized = design.residualize(seed_of(key), data, rates, tick)

    # 3. The uplift f, from the regression ỹ ≈ dᵀf(x) on the sample, without each fold in turn.
    rows, uplift = design.fit_uplift(residualized, xp.isfinite(outcome_range(sample)))

    # 4. If the sample is not the whole table, one Newton step on all of its rows.
    residualized, uplift = extend_to_all_rows(design, residualized, rows, uplift)
    tick()

    # 5. What f leaves in each population shows any effects of their own, which widen intervals.
    own_effects = design.own_effects(residualized, uplift, data.encoding)
    return CrossFit(residualized, uplift, own_effects)


def cross_fit(key: Array, data: Data) -> Any:
    """Do the slow part of `fit` and of every answer once: the rates, the lever and the residuals.

    The result is accepted wherever data is, and the key of a later call then has no effect. A
    function that changes the rows, such as `split`, drops what was fitted.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.

    Returns:
        The same data, with the fitted nuisances attached.

    >>> fitted = ju.cross_fit(key, data)
    >>> ju.average_uplift(key, fitted) == ju.average_uplift(key, data)
    True
    """
    fitted = cross_fitted(key, data)
    return data.with_fitted(fitted)


def cross_fitted(key: Array, data: Data, tick: Tick = lambda: None) -> CrossFit:
    """The result of the stages, unless the data carry it already."""
    _check(key, data)
    return _stages(key, data, tick) if data.fitted is None else local(data.fitted)


def residualized_outcomes(key: Array, data: Data) -> Residualized:
    """The result of the first two stages alone."""
    _check(key, data)
    if data.fitted is not None:
        return local(data.fitted.residualized)
    rates = data.sample.side.rates(LEVER_SEED, data)
    return data.sample.design.residualize(seed_of(key), data, rates, lambda: None)


def _check(key: Array, data: Data) -> None:
    sample = sample_of(data)
    check_complete(sample, FEWEST_ROWS)
    sample.outcome_table()
    refuse_gradient(sample)
    sample.design.check_fit(key, sample)
    data.check_readable(key)


def refuse_gradient(data: SeparateLabels) -> None:
    without_gradient(
        data,
        f"{called_function()} has no gradient, because it searches among rules. Learn outside "
        "grad, with model = fit(key, data) and residual = residualize(key, data), and "
        "differentiate the closed form on that basis: fit_minimax(residual, model.basis).",
    )
