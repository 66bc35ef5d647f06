"""What `SGDClassifier` and `SGDRegressor` share: from their parameters to epochs of descent."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from fastml._data.rows import Block, Rows
from fastml._data.targets import as_floats
from fastml._ext.checks import require_finite
from fastml._iterative import IterativeEstimator
from fastml._jit import JitLoss
from fastml._linear import SparsifiableMixin
from fastml._params import (
    BOOLEAN,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    RANDOM_STATE,
    VERBOSE,
    integer,
    one_of,
    real,
    seed_from,
)
from fastml._params import Rule as ParameterRule
from fastml._solvers.objective import LinearFit, Loss, Objective, Penalty
from fastml._solvers.progress import Progress
from fastml._solvers.sgd.epochs import (
    Descent,
    Rule,
    State,
    Step,
    Stopping,
    diverged,
    in_weight_units,
    weighted_picks,
)
from fastml._solvers.sgd.evaluation import DescentObjective, held_out_error, hold_out
from fastml._solvers.sgd.scaling import (
    LEEWAY,
    SPARSE_INTERCEPT_RATE,
    Scaling,
    centre_and_spread,
    choose_scaling,
    survey_columns,
    survey_targets,
)
from fastml._typing import Array, Data
from fastml.linear_model._objective import ObjectiveMixin

REGRESSION_LOSSES = "squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive"
USER_LOSS = ParameterRule(
    lambda value: isinstance(value, JitLoss), "a function decorated with fastml.jit_loss"
)
USUAL_ETA0 = 0.01
CALM_STEP = 0.15  # in a row's own score, for a unit of slope: longer steps add mostly noise
LONG_ROW = 1.5  # squared length
FEW_ROWS = 30  # a stream's first rows may lie close together by chance
# After this many rows, a batch with fewer values than SMALL_BATCH dense rows is surveyed only if
# it does not suit the scaling so far.
ENOUGH_ROWS, SMALL_BATCH = 200, 100
BLOW_UP = 1e8  # times the squared targets: no loss of a fit that works comes near it


class BaseSGD(ObjectiveMixin, SparsifiableMixin, IterativeEstimator):
    """``_stream`` holds, as plain data, what the next ``partial_fit`` needs of earlier rows."""

    _rules = {
        "penalty": one_of("l2", "l1", "elasticnet") | NONE,
        "alpha": NON_NEGATIVE,
        "l1_ratio": real(0, 1) | NONE,
        "fit_intercept": BOOLEAN,
        "max_iter": integer(1),
        "tol": NON_NEGATIVE | NONE,
        "shuffle": BOOLEAN,
        "verbose": VERBOSE,
        "epsilon": NON_NEGATIVE,
        "random_state": RANDOM_STATE,
        "learning_rate": one_of("constant", "optimal", "invscaling", "adaptive", "pa1", "pa2"),
        "eta0": one_of("auto") | POSITIVE,
        "power_t": NON_NEGATIVE,
        "early_stopping": BOOLEAN,
        "validation_fraction": real(0, 1, "()"),
        "n_iter_no_change": integer(1),
        "warm_start": BOOLEAN,
        "average": BOOLEAN | integer(1),
    }

    loss: Any
    penalty: str | None
    alpha: float
    l1_ratio: float | None
    fit_intercept: bool
    max_iter: int
    tol: float | None
    shuffle: bool
    epsilon: float
    random_state: Any
    learning_rate: str
    eta0: Any
    power_t: float
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: int
    warm_start: bool
    average: int
    _stream: dict[str, Any]

    def _objective(self) -> Objective:
        share = {"l1": 1.0, "elasticnet": self.l1_ratio}.get(self.penalty or "", 0.0)
        if share is None:
            raise ValueError("l1_ratio must be set when penalty is 'elasticnet'.")
        penalty = Penalty.mixed(self.alpha if self.penalty else 0.0, share)
        loss = Loss(self.loss, self.epsilon) if isinstance(self.loss, str) else self.loss
        return DescentObjective(loss, penalty, mean=self._is_automatic)

    def _fit_epochs(
        self, rows: Rows, coef: Data, intercept: Data, X: Data, y: Data, validation: Rows | None
    ) -> None:
        """``fit``, from the given weights. X and y are as the user passed them."""
        if self.warm_start and "coef_" in self.__dict__:
            coef = self.coef_ if coef is None else coef
            intercept = self.intercept_ if intercept is None else intercept
        self._train(rows, coef, intercept, None, X, y, validation)

    def _fit_batch(self, rows: Rows, X: Data, y: Data) -> None:
        """``partial_fit``."""
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit.")
        stream = self.__dict__.get("_stream", {})
        fitted = self.__dict__.get("coef_"), self.__dict__.get("intercept_")
        coef, intercept = stream.get("latest", fitted) if self.average else fitted
        self._train(rows, coef, intercept, stream, X, y, None)

    def _train(
        self,
        rows: Rows,
        coef: Data,
        intercept: Data,
        earlier: dict[str, Any] | None,
        X: Data,
        y: Data,
        validation: Rows | None,
    ) -> None:
        """One epoch that follows an `earlier` stream; or, if that is None, a whole fit."""
        block = rows.local(type(self).__name__, "Pass its chunks to partial_fit")
        picks, seed = weighted_picks(block), seed_from(self.random_state)
        objective, stream = self._objective(), dict(earlier or {})
        stream["n_rows"] = stream.get("n_rows", 0) + len(picks)
        stream["weight"] = stream.get("weight", 0.0) + rows.total_weight
        settled = earlier is None or stream["n_rows"] >= FEW_ROWS
        if self._is_automatic:
            block = in_weight_units(block, stream["weight"] / stream["n_rows"])

        scaling = self._scaling(block, objective.penalty, stream, settled)
        usual_target, target_size = self._target_units(block, picks, stream, settled)
        rule = self._rule(objective.penalty, scaling, rows.is_sparse, target_size)
        start = self._start(coef, usual_target if intercept is None else intercept)
        if earlier:
            start = State(start.coef, start.intercept, self.t_, stream.get("average"))

        stopping = Stopping(1) if earlier is not None else self._stopping(target_size)
        if self.early_stopping:
            if validation is None:
                picks, held = hold_out(block, picks, self.validation_fraction, seed)
            else:
                held = validation.local("Early stopping", "Hold out fewer rows")
            stopping = stopping._replace(held_out_error=partial(held_out_error, held))

        def solve(progress: Progress) -> State:
            with self._running_loss(objective) as loss:
                order = seed if self.shuffle else None
                descent = Descent(block, picks, scaling, loss, rule, stopping, start, order)
                state = descent.run(progress, self._validator(objective, validation))
            self.loss_curve_, self.n_iter_ = progress.losses, len(progress.losses)
            return state

        attributes = partial(self._attributes, dtype=rows.dtype)
        state = self._iterate(solve, attributes, X, y)
        self._refuse_blow_up(block, rule)
        stream["average"] = state.average
        stream.pop("latest", None)
        if self.average:
            stream["latest"] = state.coef, state.intercept
        self.__dict__.update(attributes(state.fit()), t_=state.next_step, _stream=stream)

    @property
    def _is_automatic(self) -> bool:
        """Whether steps adapt to the units of the data. Passive-aggressive ones do by nature."""
        return isinstance(self.eta0, str) and not self.learning_rate.startswith("pa")

    def _scaling(
        self, block: Block, penalty: Penalty, stream: dict[str, Any], settled: bool
    ) -> Scaling:
        """Also checks that X is finite."""
        X, sparse = block.X, not isinstance(block.X, np.ndarray)
        if not self._is_automatic:
            require_finite(X)
            return Scaling()
        if "scaling" in stream and X.size < SMALL_BATCH * (X.shape[1] + 100):
            known = Scaling(*stream["scaling"])
            if (not sparse or known.shift is None) and known.suits(X):
                return known
        # The "optimal" rates start high enough for any column that the penalty lets matter.
        enlarge = self.learning_rate != "optimal" or self.penalty is None
        # This spares hashed text a survey of its many columns.
        may_skip = sparse and "columns" not in stream and (not enlarge or X.nnz < X.shape[1])
        if may_skip and X.data.max(initial=0) <= LEEWAY and X.data.min(initial=0) >= -LEEWAY:
            return Scaling(row_norm=float(np.einsum("i,i", X.data, X.data)) / X.shape[0])
        survey = stream["columns"] = survey_columns(block, stream.get("columns"), enlarge)
        floor = math.sqrt(penalty.l2) if enlarge and settled else 1.0
        scaling = choose_scaling(survey, centre=self.fit_intercept, sparse=sparse, floor=floor)
        if stream["n_rows"] >= ENOUGH_ROWS:
            stream["scaling"] = tuple(scaling)
        return scaling

    def _target_units(
        self, block: Block, picks: Array, stream: dict[str, Any], settled: bool
    ) -> tuple[float, float]:
        """Where the intercept should start, and the targets' spread: 0 and 1 unless far off."""
        if is_classifier(self) or not self._is_automatic or not isinstance(self.loss, str):
            return 0.0, 1.0
        stream["targets"] = survey_targets(block.y[picks], stream.get("targets"))
        centre, spread = centre_and_spread(stream["targets"])
        spread = spread if settled else max(spread, 1.0)
        is_offset = self.fit_intercept and abs(centre) > LEEWAY * spread
        return centre if is_offset else 0.0, 1.0 if 1 / LEEWAY <= spread <= LEEWAY else spread

    def _rule(self, penalty: Penalty, scaling: Scaling, sparse: bool, target_size: float) -> Rule:
        schedule = self.learning_rate
        rate = USUAL_ETA0 if isinstance(self.eta0, str) else self.eta0
        offset = power = 0.0
        step: Step = "gradient"
        stride = 1.0  # a bounded slope does not grow with the targets, so the rate has to
        if self.loss == "epsilon_insensitive":
            stride = target_size
        elif self.loss == "huber" and target_size > max(1.0, self.epsilon) and self.epsilon:
            stride = target_size / self.epsilon
        if schedule in ("pa1", "pa2"):
            needed = "hinge" if is_classifier(self) else "epsilon_insensitive"
            if self.loss != needed:
                raise ValueError(f"Learning rate {schedule!r} only works with loss {needed!r}.")
            step = "pa1" if schedule == "pa1" else "pa2"
        elif schedule == "optimal":
            if self.alpha == 0:
                raise ValueError("alpha must be > 0 since learning_rate is 'optimal'.")
            first = self.alpha**-0.25
            if self._is_automatic and (self._is_quadratic or self._starts_calmly(scaling)):
                first = min(first, stride * CALM_STEP / (scaling.row_norm + scaling.intercept_rate))
            rate, offset, power = 1 / self.alpha, 1 / (self.alpha * first) - 1, 1.0
        else:
            rate, power = stride * rate, self.power_t if schedule == "invscaling" else 0.0
        if self._is_automatic and self._is_quadratic:
            step = "capped"

        intercept_rate = scaling.intercept_rate if self.fit_intercept else 0.0
        if sparse and scaling.scale is None and (schedule == "optimal" or not self._is_automatic):
            intercept_rate = min(intercept_rate, SPARSE_INTERCEPT_RATE)
        average_from = float(self.average) or math.inf
        return Rule(rate, step, offset, power, *penalty, intercept_rate, average_from)

    def _starts_calmly(self, scaling: Scaling) -> bool:
        """The "optimal" schedule's usual start is meant for rows of unit length.

        It is kept for standard rows that go in order, where scikit-learn's fit can be repeated.
        """
        return scaling.row_norm > LONG_ROW and (self.shuffle or scaling.scale is not None)

    @property
    def _is_quadratic(self) -> bool:
        return isinstance(self.loss, str) and self.loss.startswith("squared")

    def _stopping(self, target_size: float) -> Stopping:
        tol = self.tol
        if tol is not None and target_size < 1 and not self.early_stopping:
            tol *= target_size if self.loss == "epsilon_insensitive" else target_size**2
        return Stopping(self.max_iter, tol, self.n_iter_no_change, self.learning_rate == "adaptive")

    def _start(self, coef: Data, intercept: Data) -> State:
        n_classes = len(self.classes_) if is_classifier(self) else 2
        shape = n_classes if n_classes > 2 else 1, self.n_features_in_
        if coef is not None:
            coef = as_floats(coef.toarray() if hasattr(coef, "toarray") else coef, "coef_init")
            if np.atleast_2d(coef).shape != shape:
                raise ValueError(
                    f"The initial coef has shape {coef.shape}; the data needs {shape}."
                )
            coef = coef.reshape(shape)
        intercept = as_floats(intercept, "intercept_init")
        if intercept.shape not in ((), shape[:1]):
            raise ValueError(
                f"The initial intercept has shape {intercept.shape}; the data needs {shape[:1]}."
            )
        return State(coef, np.zeros(shape[0]) + intercept)

    def _running_loss(self, objective: Objective) -> AbstractContextManager[Any]:
        return nullcontext(objective.loss) if isinstance(self.loss, str) else self.loss.running()

    def _validator(self, objective: Objective, validation: Rows | None) -> Any:
        """What to call after each epoch to fill ``validation_loss_curve_``."""
        self.__dict__.pop("validation_loss_curve_", None)
        if validation is None:
            return None
        mean_loss = replace(objective, penalty=Penalty(), mean=True)
        curve: list[float] = []
        self.validation_loss_curve_ = curve
        return lambda fit: curve.append(mean_loss.value(validation, fit.coef, fit.intercept))

    def _refuse_blow_up(self, block: Block, rule: Rule) -> None:
        """Too high a rate can ruin a fit long before anything overflows."""
        if self._is_quadratic and rule.step == "gradient" and self.loss_curve_[-1] > BLOW_UP:
            largest = 1.0 if is_classifier(self) else float(np.abs(block.y).max())
            if self.loss_curve_[-1] > BLOW_UP * largest * largest:
                raise diverged()

    def _attributes(self, fit: LinearFit, dtype: Any) -> dict[str, Any]:
        coef = fit.coef if is_classifier(self) else fit.coef[0]
        return {"coef_": coef.astype(dtype, copy=False), "intercept_": fit.intercept.astype(dtype)}
