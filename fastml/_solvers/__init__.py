"""The algorithms. They run passes over rows and know nothing of estimators."""
