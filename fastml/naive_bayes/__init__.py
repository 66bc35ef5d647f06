"""Classifiers that take the features as independent within each class."""

from fastml._namespace import publish
from fastml.naive_bayes._bernoulli import BernoulliNB
from fastml.naive_bayes._categorical import CategoricalNB
from fastml.naive_bayes._gaussian import GaussianNB
from fastml.naive_bayes._multinomial import ComplementNB, MultinomialNB

__all__ = ["BernoulliNB", "CategoricalNB", "ComplementNB", "GaussianNB", "MultinomialNB"]
__getattr__ = publish(__name__)
