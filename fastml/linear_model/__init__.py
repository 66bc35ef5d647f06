"""Linear regression and classification."""

from fastml._namespace import publish
from fastml.linear_model._lasso import ElasticNet, Lasso
from fastml.linear_model._lasso_cv import ElasticNetCV, LassoCV
from fastml.linear_model._lasso_path import enet_path, lasso_path
from fastml.linear_model._linear_regression import LinearRegression
from fastml.linear_model._logistic import LogisticRegression
from fastml.linear_model._logistic_cv import LogisticRegressionCV
from fastml.linear_model._ridge import Ridge
from fastml.linear_model._ridge_cv import RidgeCV
from fastml.linear_model._sgd_classifier import SGDClassifier
from fastml.linear_model._sgd_regressor import SGDRegressor
from fastml.linear_model._summary import CoefficientTable

__all__ = [
    "CoefficientTable",
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearRegression",
    "LogisticRegression",
    "LogisticRegressionCV",
    "Ridge",
    "RidgeCV",
    "SGDClassifier",
    "SGDRegressor",
    "enet_path",
    "lasso_path",
]
__getattr__ = publish(__name__)
