"""Classic machine learning on a CPU, with scikit-learn's interface.

Every public name imports from here, and from the module that scikit-learn keeps it in.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fastml._namespace import MissingModuleHint, explain_missing

if TYPE_CHECKING:
    from fastml._config import *  # noqa: F403
    from fastml._jit import *  # noqa: F403
    from fastml.cluster import *  # noqa: F403
    from fastml.decomposition import *  # noqa: F403
    from fastml.diagnostics import *  # noqa: F403
    from fastml.discriminant_analysis import *  # noqa: F403
    from fastml.feature_selection import *  # noqa: F403
    from fastml.linear_model import *  # noqa: F403
    from fastml.mixture import *  # noqa: F403
    from fastml.naive_bayes import *  # noqa: F403
    from fastml.neighbors import *  # noqa: F403
    from fastml.plot import *  # noqa: F403
    from fastml.preprocessing import *  # noqa: F403
    from fastml.svm import *  # noqa: F403

__version__ = "0.1.0"

# A module is imported when one of its names is first used, which keeps start-up short.
_EXPORTS = {
    "_config": "show_config",
    "_jit": "jit_kernel jit_loss jit_metric",
    "cluster": "KMeans MiniBatchKMeans kmeans_plusplus",
    "decomposition": "PCA FactorAnalysis",
    "diagnostics": "Diagnosis ObjectiveDiagnosis diagnose diagnose_objective",
    "discriminant_analysis": "LinearDiscriminantAnalysis QuadraticDiscriminantAnalysis",
    "feature_selection": "VarianceThreshold chi2 f_classif f_regression",
    "linear_model": (
        "CoefficientTable ElasticNet ElasticNetCV Lasso LassoCV LinearRegression "
        "LogisticRegression LogisticRegressionCV Ridge RidgeCV SGDClassifier SGDRegressor "
        "enet_path lasso_path"
    ),
    "mixture": "GaussianMixture",
    "naive_bayes": "BernoulliNB CategoricalNB ComplementNB GaussianNB MultinomialNB",
    "neighbors": (
        "KNeighborsClassifier KNeighborsRegressor NearestNeighbors kneighbors_graph "
        "radius_neighbors_graph"
    ),
    "plot": (
        "ClusterDisplay ExplainedVarianceDisplay FactorLoadingsDisplay LossCurveDisplay "
        "MarginViolationsDisplay RegularizationPathDisplay SVMBoundaryDisplay"
    ),
    "preprocessing": "MinMaxScaler PolynomialFeatures StandardScaler",
    "svm": "SVC SVR LinearSVC LinearSVR SubgradientSVC",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SCIKIT_LEARN_MODULES = [
    "",
    *_EXPORTS,
    "model_selection",
    "pipeline",
    "metrics",
    "ensemble",
    "tree",
]

if not TYPE_CHECKING:  # type checkers go by the star imports
    __all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return importlib.import_module(f"fastml.{name}")
    if name not in _HOMES:
        return explain_missing(__name__, name, _SCIKIT_LEARN_MODULES)
    globals()[name] = getattr(importlib.import_module(f"fastml.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_EXPORTS})


sys.meta_path.append(MissingModuleHint)
