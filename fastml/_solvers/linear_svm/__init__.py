"""Linear support vector machines with a free intercept, solved to a certified duality gap."""

from fastml._solvers.linear_svm.driver import fit_linear_svm

__all__ = ["fit_linear_svm"]
