"""Support vector machines with a kernel: the dual problem, and the fitted decision function."""
