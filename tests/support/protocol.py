"""scikit-learn's estimator checks."""

from sklearn.utils.estimator_checks import parametrize_with_checks

WEIGHT_CHECKS = (
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
)


def estimator_checks(estimators, random_order=lambda estimator: False):
    """Parametrise a test on (estimator, check).

    Weights equal repeats only in distribution where a fit draws rows at random, so the weight
    checks may fail for estimators that `random_order` accepts. No other check may.
    """

    def excused(estimator):
        reason = "repeating rows changes the random start or order"
        return dict.fromkeys(WEIGHT_CHECKS, reason) if random_order(estimator) else {}

    return parametrize_with_checks(estimators, expected_failed_checks=excused, xfail_strict=False)
