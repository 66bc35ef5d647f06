"""Discriminant analysis, Gaussian naive Bayes, mixtures and factor analysis."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from benchmarks.case import Case, classification, clusters, peer

LDA = "discriminant_analysis.LinearDiscriminantAnalysis"
QDA = "discriminant_analysis.QuadraticDiscriminantAnalysis"
NB = "naive_bayes.GaussianNB"
MIXTURE = "mixture.GaussianMixture"
FACTORS = "decomposition.FactorAnalysis"
N_STEPS = 20
N_JUDGED = 20_000  # rows on which a fit's quality is measured


def labelled(n, d, k):
    return lambda size: classification(size(n) + 2 * d * k, d, k)


def wide_labelled(size):
    return classification(size(200), size(5000), 4)


def unlabelled(n, d, k):
    return lambda size: clusters(size(n) + 4 * d * k, d, k)[:1]


def factors(n, d, k):
    def generate(size):
        rng, shape = np.random.default_rng(0), (size(n), size(d))
        signal = rng.normal(size=(shape[0], k)) @ rng.normal(size=(k, shape[1]))
        return (signal + rng.normal(size=shape) * rng.uniform(0.5, 2, shape[1]),)

    return generate


def error_rate(_, model, X, y):
    return 1 - model.score(X[:N_JUDGED], y[:N_JUDGED])


def perplexity(_, model, X):
    """Per column, so that it is positive and differences are relative."""
    return np.exp(-model.score(X[:N_JUDGED]) / X.shape[1])


def factor_discrepancy(_, model, X):
    """By the matrix determinant lemma and Woodbury's identity, so that wide data is cheap."""
    units = np.sqrt(model.noise_variance_)
    Z, W = (X - model.mean_) / units, model.components_ / units
    inner, scores = np.eye(len(W)) + W @ W.T, W @ Z.T
    distances = (Z**2).sum() - (scores * np.linalg.solve(inner, scores)).sum()
    return 2 * np.log(units).sum() + np.linalg.slogdet(inner)[1] + distances / len(X)


class OneDalMixture:
    """oneDAL's EM, from a given start."""

    def __init__(self, **params):
        import daal4py

        self.params, self.full = params, params["covariance_type"] == "full"
        self.em = daal4py.em_gmm(
            params["n_components"],
            maxIterations=params["max_iter"],
            accuracyThreshold=0.0,
            regularizationFactor=params["reg_covar"],
            covarianceStorage="full" if self.full else "diagonal",
        )

    def fit(self, X):
        start, invert = self.params, np.linalg.inv if self.full else np.reciprocal
        covariances = [invert(np.atleast_2d(each)) for each in start["precisions_init"]]
        self.found = self.em.compute(
            X, start["weights_init"][None], start["means_init"], covariances
        )
        return self

    def score(self, X):
        parts = zip(self.found.weights[0], self.found.means, self.found.covariances)
        joint = [np.log(w) + multivariate_normal(m, np.squeeze(c)).logpdf(X) for w, m, c in parts]
        return logsumexp(joint, axis=0).mean()


def same_start(form, k, max_iter):
    """Parameters for a fixed number of iterations from the first rows."""

    def params(X):
        precision = 1 / X.var(axis=0)
        one = {"diag": precision, "spherical": precision.mean()}.get(form, np.diag(precision))
        return {
            "n_components": k,
            "covariance_type": form,
            "max_iter": max_iter,
            "tol": 0,
            "reg_covar": 1e-6,
            "weights_init": np.full(k, 1 / k),
            "means_init": X[:k],
            "precisions_init": one if form == "tied" else np.array([one] * k),
        }

    return params


def steps(name, form, n, d, k):
    params = same_start(form, k, N_STEPS)
    peers = {"oneDAL": OneDalMixture} if form in ("full", "diag") else {}
    return Case(name, MIXTURE, unlabelled(n, d, k), params=params, loss=perplexity, peers=peers)


def default_mixture(form):
    params = {"n_components": 8, "covariance_type": form, "random_state": 0}
    data = unlabelled(100_000, 16, 8)
    # The starts are random, so the two libraries may reach different maxima.
    return Case(f"gmm_{form}_default", MIXTURE, data, params=params, loss=perplexity, slack=0.02)


def classifier(name, estimator, *faster_solvers, **params):
    peers = {solver: peer(f"sklearn.{estimator}", solver=solver) for solver in faster_solvers}
    data = labelled(500_000, 50, 5)
    return Case(name, estimator, data, params=params, loss=error_rate, slack=0.002, peers=peers)


def factor_fit(name, data, k):
    params = {"n_components": k}
    return Case(name, FACTORS, data, params=params, loss=factor_discrepancy, slack=1e-6)


def queries(prefix, estimator, data, methods, **options):
    return [
        Case(f"{prefix}_{method}_{label}", estimator, data, method, n_queries=n_queries, **options)
        for method in methods
        for label, n_queries in (("one_row", 1), ("million", 1_000_000))
    ]


def squared_length(result, *_):
    """The same for any signs of the axes."""
    return 1 + np.mean(result**2)


def mixture_queries(form):
    methods = ["predict", "predict_proba", "score_samples"]
    data = unlabelled(1_000_000, 10, 5)
    return queries(f"gmm_{form}", MIXTURE, data, methods, params=same_start(form, 5, 1))


def factor_queries(method, loss):
    """scikit-learn's fit stops a little short of the maximum, so results agree only roughly."""
    data, params = factors(1_000_000, 20, 3), {"n_components": 3}
    return queries("factors", FACTORS, data, [method], params=params, loss=loss, slack=0.01)


MILLION = labelled(1_000_000, 20, 5)
CASES = [
    classifier("lda", LDA, "lsqr"),
    classifier("lda_auto_shrinkage", LDA, solver="lsqr", shrinkage="auto"),
    Case("lda_wide", LDA, wide_labelled, loss=error_rate),
    classifier("qda", QDA, "eigen"),
    classifier("nb_gaussian", NB),
    *queries("lda", LDA, MILLION, ["predict", "predict_proba", "decision_function"]),
    *queries("lda", LDA, MILLION, ["transform"], loss=squared_length),
    *queries("qda", QDA, MILLION, ["predict", "predict_proba", "decision_function"]),
    *queries("nb_gaussian", NB, MILLION, ["predict", "predict_proba"]),
    steps("gmm_full", "full", 100_000, 16, 8),
    steps("gmm_tied", "tied", 100_000, 16, 8),
    steps("gmm_diag", "diag", 100_000, 32, 32),
    steps("gmm_spherical", "spherical", 100_000, 32, 32),
    steps("gmm_100_columns", "full", 20_000, 100, 2),
    *map(default_mixture, ["full", "tied", "diag", "spherical"]),
    *mixture_queries("full"),
    *mixture_queries("diag"),
    factor_fit("factor_analysis", factors(50_000, 100, 10), 10),
    factor_fit("factor_analysis_wide", factors(100, 5000, 5), 5),
    factor_fit("factor_analysis_too_few", factors(300, 130, 12), 7),
    *factor_queries("score_samples", lambda result, *_: -result.mean()),
    *factor_queries("transform", squared_length),
]
