"""Logistic regression whose penalty is chosen by cross-validation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from fastml._base import fitting
from fastml._data.rows import Block, MemoryRows, Rows, stack
from fastml._data.sparse import dense_if_faster
from fastml._data.targets import as_floats
from fastml._ext.products import project
from fastml._params import ARRAY_LIKE, BOOLEAN, CALLABLE, CV, NONE, instance_of, integer, one_of
from fastml._solvers.objective import LinearFit, Objective
from fastml._solvers.progress import Progress
from fastml._solvers.smooth import minimise
from fastml._typing import Array, Data, Seed
from fastml.linear_model._logistic import NEWTON_NAMES, LogisticModel, LogisticRegression

UNSET = one_of("warn")  # scikit-learn's stand-in for a default that is about to change


class LogisticRegressionCV(LogisticModel):
    """`LogisticRegression` with ``C`` and ``l1_ratio`` chosen by cross-validation.

    Each fold runs from the strongest penalty to the weakest, and every fit starts from a
    prediction made from the fits before it.

    Parameters
    ----------
    Cs : int or array-like of float, default=10
        The values of ``C`` to try, or how many to space geometrically from 1e-4 to 1e4.
    l1_ratios : array-like of float, default=None
        The values of ``l1_ratio`` to try. None means an L2 penalty.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    cv : int, splitter or iterable of (train, test), default=None
        The folds; by default 5 stratified ones.
    dual : bool, default=False
        Has no effect: the answer is the same.
    penalty : {"l1", "l2", "elasticnet"}, default="deprecated"
        An older way to set the penalty. If given, "l1" and "l2" override `l1_ratios`.
    scoring : str or callable, default=None
        A scikit-learn scorer or its name; by default, accuracy.
    solver : str, default="lbfgs"
        Any of scikit-learn's names. All run one Newton-type solver.
    tol : float, default=1e-4
        Each fit stops as near its minimum as in `LogisticRegression`.
    max_iter : int, default=100
        The most iterations in each fit.
    class_weight : dict or "balanced", default=None
        A factor on the weights of each class's rows, in fitting but not in scoring.
    n_jobs : int, default=None
        Has no effect: each fit uses all threads.
    verbose : int, default=0
        Whether to show a progress bar.
    refit : bool, default=True
        Whether to fit all rows at the best setting. If not, each fold's best fit is averaged.
    intercept_scaling : float, default=1.0
        Has no effect, because the intercept is not penalised.
    random_state : int, RandomState instance or None, default=None
        Has no effect: the fits are deterministic.
    use_legacy_attributes : bool, default=True
        Whether to repeat the results for each class, as described under Attributes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (n_scores, n_features)
        The weights. There is one score for two classes, and otherwise one for each class.
    intercept_ : ndarray of shape (n_scores,)
        The intercepts.
    Cs_, l1_ratios_ : ndarray
        The values that were tried.
    C_, l1_ratio_ : float
        The values chosen. In the legacy form, arrays that repeat them for each score.
    scores_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        The held-out scores. In the legacy form, a dict from each score's label to an array of
        shape (n_folds, n_Cs, n_l1_ratios), without the last axis if `l1_ratios` is None.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs, n_scores, n_terms)
        Each fit's weights, then its intercept if fitted. The legacy form is a dict like that of
        ``scores_``, with a further axis of terms.
    n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        Each fit's iterations. In the legacy form, shaped like an entry of ``scores_`` after a
        first axis of length 1.
    loss_curve_ : list of float
        The objective after each iteration of the refit; empty without one.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the columns, if X had any.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastml import LogisticRegressionCV
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LogisticRegressionCV(Cs=[0.001, 10], use_legacy_attributes=False).fit(X, y)
    >>> model.C_, model.scores_.shape
    (10.0, (5, 1, 2))
    """

    _rules = LogisticModel._rules | {
        "Cs": integer(1) | ARRAY_LIKE,
        "l1_ratios": NONE | ARRAY_LIKE | UNSET,
        "cv": CV,
        "penalty": one_of("l1", "l2", "elasticnet", "deprecated"),
        "scoring": NONE | instance_of(str) | CALLABLE,
        "solver": one_of(*NEWTON_NAMES),
        "max_iter": integer(0),
        "refit": BOOLEAN,
        "use_legacy_attributes": BOOLEAN | UNSET,
    }

    def __init__(
        self,
        *,
        Cs: Any = 10,
        l1_ratios: Any = None,
        fit_intercept: bool = True,
        cv: Any = None,
        dual: bool = False,
        penalty: str = "deprecated",
        scoring: str | Callable[..., float] | None = None,
        solver: str = "lbfgs",
        tol: float = 1e-4,
        max_iter: int = 100,
        class_weight: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        refit: bool = True,
        intercept_scaling: float = 1.0,
        random_state: Seed = None,
        use_legacy_attributes: bool = True,
    ) -> None:
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.dual = dual
        self.penalty = penalty
        self.scoring = scoring
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.class_weight = class_weight
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.refit = refit
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.use_legacy_attributes = use_legacy_attributes

    @fitting
    def fit(self, X: Data, y: Data, sample_weight: Data = None, **params: Any) -> Self:
        """Choose the penalty and fit the model.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How many times each row counts, in fitting and in scoring.
        **params : dict
            For the splitter, such as ``groups``. With metadata routing, also for the scorer.

        Returns
        -------
        self
            The fitted estimator.
        """
        self.Cs_, self.l1_ratios_ = self._grid()
        plain = dense_if_faster(self._labelled_rows(X, y, sample_weight))
        rows = self._with_class_weight(plain)
        split_params, score_params = self._route(_at_hand(plain).weight, params)
        block = _at_hand(rows)
        labels = np.array(self.classes_.tolist())[block.y]  # splitters refuse an object array
        splitter = check_cv(self.cv, block.y, classifier=True)
        folds = list(splitter.split(block.X, labels, **split_params))
        if not folds:
            raise ValueError("cv gave no folds.")

        def solve(progress: Progress) -> LinearFit:
            paths, scores, n_iter = self._cross_validate(rows, folds, score_params, progress)
            self.loss_curve_, first = [], len(progress.losses)
            C, l1_ratio, fit = self._choose(paths, scores)
            if self.refit:
                fit = self._minimise(rows, C, l1_ratio, fit, progress)
                self.loss_curve_ = progress.losses[first:]
            self._keep(
                C, l1_ratio, paths if self.fit_intercept else paths[..., :-1], scores, n_iter
            )
            return fit

        self.__dict__.update(self._attributes(self._iterate(solve, self._attributes, X, y)))
        return self

    def score(self, X: Data, y: Data, sample_weight: Data = None, **score_params: Any) -> float:
        """Score the model as `scoring` says.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows to classify.
        y : array-like of shape (n_samples,)
            Their true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.
        **score_params : dict
            For the scorer.

        Returns
        -------
        float
            The score; higher is better.
        """
        if self._scores_accuracy and not score_params:
            return super().score(X, y, sample_weight)
        if sample_weight is not None:
            score_params["sample_weight"] = sample_weight
        if get_config()["enable_metadata_routing"]:
            score_params = process_routing(self, "score", **score_params).scorer.score
        return float(self._scorer()(self, X, y, **score_params))

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe how metadata reach the splitter and the scorer.

        Returns
        -------
        MetadataRouter
            scikit-learn's description.
        """
        scoring = (
            MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
        )
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
            .add(scorer=self._scorer(), method_mapping=scoring)
        )

    def _objective(self) -> Objective:
        return self._objective_at(float(np.ravel(self.C_)[0]), float(np.ravel(self.l1_ratio_)[0]))

    @property
    def _scores_accuracy(self) -> bool:
        return self.scoring in (None, "warn", "accuracy")

    @property
    def _has_ratios(self) -> bool:
        return self.l1_ratios is not None and not isinstance(self.l1_ratios, str)

    def _scorer(self) -> Any:
        return get_scorer("accuracy" if self._scores_accuracy else self.scoring)

    def _grid(self) -> tuple[Array, Array]:
        Cs = np.logspace(-4, 4, self.Cs) if np.ndim(self.Cs) == 0 else np.array(self.Cs, float)
        if Cs.ndim != 1 or not len(Cs) or not (Cs > 0).all():
            raise ValueError(f"Cs must be a list of positive numbers. Got {self.Cs!r}.")
        if self.penalty == "elasticnet" and not self._has_ratios:
            raise ValueError("l1_ratios must be specified when penalty is elasticnet.")
        if self.penalty in ("l1", "l2") or not self._has_ratios:
            return Cs, np.array([float(self.penalty == "l1")])
        ratios = as_floats(self.l1_ratios, "l1_ratios").copy()
        if ratios.ndim != 1 or not len(ratios) or ratios.min() < 0 or ratios.max() > 1:
            raise ValueError(f"l1_ratios must be a list of numbers from 0 to 1. Got {ratios!r}.")
        return Cs, ratios

    def _route(self, weight: Array | None, params: dict[str, Any]) -> tuple[Any, Any]:
        """The splitter's arguments and the scorer's."""
        weights = {} if weight is None else {"sample_weight": weight}
        if not get_config()["enable_metadata_routing"]:
            return params, weights
        routed = process_routing(self, "fit", **weights, **params)
        return routed.splitter.split, routed.scorer.score

    def _minimise(
        self, rows: Rows, C: float, l1_ratio: float, start: LinearFit | None, progress: Progress
    ) -> LinearFit:
        return minimise(
            rows,
            self._objective_at(float(C), float(l1_ratio)),
            self._n_scores,
            fit_intercept=self.fit_intercept,
            tol=self.tol,
            max_iter=self.max_iter,
            progress=progress,
            start=start,
        )

    def _cross_validate(
        self, rows: Rows, folds: list[Any], score_params: dict[str, Any], progress: Progress
    ) -> tuple[Array, Array, Array]:
        """Every fit's terms, held-out score and iterations, by fold, ratio and C."""
        block = _at_hand(rows)
        shape = len(folds), len(self.l1_ratios_), len(self.Cs_)
        paths = np.zeros((*shape, self._n_scores, rows.n_features + 1))
        scores, n_iter = np.empty(shape), np.empty(shape, np.int32)
        for fold, (train, test) in enumerate(folds):
            training, held_out = block.select(train), block.select(test)
            if not (held_out.n_rows and 0 < MemoryRows(training).total_weight < inf):
                raise ValueError(f"Fold {fold} has no rows to score, or no weight to train on.")
            score = self._fold_scorer(held_out, test, rows.n_rows, score_params)
            for i, l1_ratio in enumerate(self.l1_ratios_):
                last = None
                for j in np.argsort(self.Cs_):
                    start = _predict_fit(paths[:, i], fold, last, j)
                    fit = self._minimise(
                        MemoryRows(training), self.Cs_[j], l1_ratio, start, progress
                    )
                    paths[fold, i, j, :, :-1], paths[fold, i, j, :, -1] = fit.coef, fit.intercept
                    scores[fold, i, j], n_iter[fold, i, j], last = score(fit), fit.n_iter, j
        return paths, scores, n_iter

    def _fold_scorer(
        self, held_out: Block, test: Array, n_rows: int, params: dict[str, Any]
    ) -> Callable[[LinearFit], float]:
        params = {
            name: np.asarray(value)[test] if np.shape(value)[:1] == (n_rows,) else value
            for name, value in params.items()
        }
        weight = params.get("sample_weight")
        if weight is None or weight.any():
            if self._scores_accuracy:
                return partial(_mean_of, _correct, held_out, weight)
            if self.scoring == "neg_log_loss":
                return partial(_mean_of, _log_likelihoods, held_out, weight)
        model, scorer = LogisticRegression(), self._scorer()
        model.classes_, model.n_features_in_ = self.classes_, self.n_features_in_
        if not callable(self.scoring):  # a named scorer takes class 1 as the positive one
            model.classes_ = np.arange(len(self.classes_))
            held_out = _with_every_class(replace(held_out, weight=weight), model.classes_)
            params |= {} if held_out.weight is None else {"sample_weight": held_out.weight}

        def score(fit: LinearFit) -> float:
            model.coef_, model.intercept_ = fit.coef, fit.intercept
            return float(scorer(model, held_out.X, model.classes_[held_out.y], **params))

        return score

    def _choose(self, paths: Array, scores: Array) -> tuple[float, float, LinearFit]:
        """The best setting and its mean fit over the folds. A tie goes to the earlier C."""
        by_C = scores.transpose(0, 2, 1).reshape(len(scores), -1)
        if self.refit:
            by_C = np.broadcast_to(by_C.sum(axis=0), by_C.shape)
        if np.isnan(by_C).all(axis=1).any():
            raise ValueError("The scorer gave NaN for every setting of the penalty.")
        j, i = np.divmod(np.nanargmax(by_C, axis=1), len(self.l1_ratios_))
        fit = _as_fit(paths[np.arange(len(paths)), i, j].mean(axis=0))
        if self.refit:
            i, j = i[:1], j[:1]
        return float(self.Cs_[j].mean()), float(self.l1_ratios_[i].mean()), fit

    def _keep(self, C: Any, l1_ratio: Any, paths: Any, scores: Any, n_iter: Array) -> None:
        if self.use_legacy_attributes:
            paths, scores, n_iter = (
                values.swapaxes(1, 2) if self._has_ratios else values[:, 0]
                for values in (paths, scores, n_iter)
            )
            labels = self.classes_[-self._n_scores :].tolist()
            paths = {label: paths[..., c, :] for c, label in enumerate(labels)}
            scores, n_iter = {label: scores.copy() for label in labels}, n_iter[None]
            C, l1_ratio = np.full(len(labels), C), np.full(len(labels), l1_ratio)
        self.C_, self.l1_ratio_ = C, l1_ratio
        self.coefs_paths_, self.scores_, self.n_iter_ = paths, scores, n_iter


def _at_hand(rows: Rows) -> Block:
    return rows.local("LogisticRegressionCV", "Fit and score LogisticRegression at each C")


def _with_every_class(block: Block, codes: Array) -> Block:
    """Scorers find the classes in y, so a missing one gets a row without weight."""
    missing = np.setdiff1d(codes, block.y)
    if not len(missing):
        return block
    weight = np.ones(block.n_rows) if block.weight is None else block.weight
    extra = Block(block.X[np.zeros_like(missing)], missing, np.zeros(len(missing)))
    return stack([replace(block, weight=weight), extra])


def _mean_of(
    per_row: Callable[[Block, LinearFit], Array], block: Block, weight: Array | None, fit: LinearFit
) -> float:
    return float(np.average(per_row(block, fit), weights=weight))


def _correct(block: Block, fit: LinearFit) -> Array:
    return project(block.X, fit.coef, fit.intercept, None, "argmax") == block.y


def _log_likelihoods(block: Block, fit: LinearFit) -> Array:
    """Bounded below, as in scikit-learn's log loss."""
    logs = project(block.X, fit.coef, fit.intercept, None, "log_softmax")
    return np.maximum(logs[np.arange(block.n_rows), block.y], np.log(np.finfo(block.X.dtype).eps))


def _as_fit(terms: Array) -> LinearFit:
    return LinearFit(terms[:, :-1].copy(), terms[:, -1].copy())


def _predict_fit(paths: Array, fold: int, last: int | None, next_: int) -> LinearFit | None:
    """This fold's last fit, moved as the fold before it moved between the same penalties."""
    if fold == 0:
        return None if last is None else _as_fit(paths[0, last])
    guide = paths[fold - 1, next_]
    if last is None:
        return _as_fit(guide)
    return _as_fit(guide + (paths[fold, last] - paths[fold - 1, last]) * (guide != 0))
