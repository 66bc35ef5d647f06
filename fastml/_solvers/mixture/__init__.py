"""Gaussian mixtures: the model and its M-step, the starts, and batch and online EM."""
