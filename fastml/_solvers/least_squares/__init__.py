"""Least squares and ridge regression: minimise Σ w (y - X coef - intercept)² + alpha |coef|².

`problem` chooses among the routes `normal`, `dual`, `factored` and `iterative`. Within this
package, coefficients have shape (n_features, n_targets).
"""
