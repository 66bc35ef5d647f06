"""How often ``diagnose`` is right, on problems whose cause is known by construction."""

import argparse
from collections import Counter

import numpy as np
from sklearn.pipeline import make_pipeline

import fastml as fm


def problem(rng, n, d, shape, classify, noise):
    """y follows a linear or curved function of the first few columns, plus noise."""
    X = rng.normal(size=(n, d))
    weights = rng.choice([-1, 1], 3) * rng.uniform(0.7, 1.3, 3)
    signal = {
        "linear": lambda: X[:, : min(d, 3)] @ weights[:d],
        "product": lambda: X[:, 0] * X[:, 1] + 0.2 * X[:, 0],
        "ring": lambda: X[:, 0] ** 2 + X[:, 1] ** 2,
        "wave": lambda: np.sin(2 * X[:, 0]) + 0.3 * X[:, 1],
    }[shape]()
    y = (signal - np.median(signal)) / signal.std() + noise * rng.normal(size=n)
    if not classify:
        return X, 50 + 10 * y
    order = np.argsort(y > 0, kind="stable")  # sorted labels must do no harm
    return X[order], (y > 0)[order].astype(int)


def scenarios(rng):
    """(name, cause, estimator, X, y), with sizes, noise and strengths drawn at random."""

    def data(shape, classify, rows=(400, 1000), columns=(2, 6), noise=(0.1, 0.5)):
        n, d = rng.integers(*rows), rng.integers(*columns)
        return problem(rng, n, d, shape, classify, rng.uniform(*noise))

    def curved():
        return rng.choice(["product", "ring", "wave"])

    def polynomial(degree):
        return make_pipeline(fm.PolynomialFeatures(degree), fm.LinearRegression())

    strength, noisy = 10 ** rng.uniform(0, 1), (0.7, 1.3)
    few, many = (60, 120), (40, 90)
    under = {
        "line for a curve": (fm.LinearRegression(), data(curved(), False)),
        "plane for a ring": (fm.LogisticRegression(), data(rng.choice(["product", "ring"]), True)),
        "heavy ridge": (fm.Ridge(1000 * strength), data("linear", False)),
        "heavy lasso": (fm.Lasso(4 + strength), data("linear", False)),
        "too many neighbours": (fm.KNeighborsRegressor(250), data(curved(), False)),
        "flat kernel": (fm.SVC(gamma=1e-4 / strength), data("ring", True)),
    }
    over = {
        "high degree": (polynomial(7), data("linear", False, few, (2, 4))),
        "one neighbour": (fm.KNeighborsClassifier(1), data("linear", True, noise=noisy)),
        "narrow kernel": (fm.SVC(C=100, gamma=30 * strength), data("linear", True, columns=(3, 6))),
        "idle columns": (fm.LinearRegression(), data("linear", False, few, many, noisy)),
        "idle columns, no penalty": (fm.LogisticRegression(C=1e3), data("linear", True, few, many)),
        "narrow regression": (
            fm.SVR(C=1e3, gamma=10 * strength),
            data(curved(), False, columns=(3, 6)),
        ),
    }
    good = {
        "line": (fm.LinearRegression(), data("linear", False)),
        "noisy line": (fm.Ridge(), data("linear", False, noise=noisy)),
        "plane": (fm.LogisticRegression(), data("linear", True)),
        "noisy labels": (fm.LinearDiscriminantAnalysis(), data("linear", True, noise=noisy)),
        "quadratic": (polynomial(2), data(rng.choice(["product", "ring"]), False)),
        "kernel for a ring": (fm.SVC(), data("ring", True, columns=(2, 4))),
    }
    for cause, group in ("underfitting", under), ("overfitting", over), ("good fit", good):
        for name, (estimator, (X, y)) in group.items():
            yield name, cause, estimator, X, y


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(100, 105))
    outcomes = Counter()
    for seed in parser.parse_args().seeds:
        for name, cause, estimator, X, y in scenarios(np.random.default_rng(seed)):
            verdict = fm.diagnose(estimator, X, y, random_state=seed).verdict
            outcomes[verdict == cause] += 1
            if verdict != cause:
                print(f"seed {seed}, {name}: {verdict}, not {cause}", flush=True)
    print(f"{outcomes[True]} of {outcomes.total()} right")


if __name__ == "__main__":
    main()
