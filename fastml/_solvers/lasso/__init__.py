"""Least squares with an elastic-net penalty."""
