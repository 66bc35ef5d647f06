"""Linear models whose loss has a continuous slope, with an L2, L1 or elastic-net penalty."""

from fastml._solvers.smooth.driver import minimise

__all__ = ["minimise"]
