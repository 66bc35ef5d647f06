"""Maximum-likelihood factor analysis: the likelihood, two methods, their starts, and rotations."""
