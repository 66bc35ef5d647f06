"""The same code on scikit-learn and on fastml: only the import differs."""

import time
import warnings

import sklearn.cluster
import sklearn.decomposition
import sklearn.linear_model
import sklearn.neighbors
import sklearn.svm
from sklearn.datasets import load_breast_cancer, load_digits, make_blobs
from sklearn.model_selection import train_test_split

import fastml


def accuracy_task(X, y, **params):
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
    return lambda model: model(**params).fit(X_train, y_train).score(X_test, y_test)


def measure(task, model):
    """The quality and the faster of two runs, in milliseconds."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        quality = task(model)
        times.append(1e3 * (time.perf_counter() - start))
    time.sleep(0.2)  # lets this library's threads go idle before the other one runs
    return quality, min(times)


digits, tumours = load_digits(return_X_y=True), load_breast_cancer(return_X_y=True)
large, _ = make_blobs(500_000, 20, centers=30, cluster_std=6, random_state=0)

TASKS = [
    ("digits, accuracy", sklearn.neighbors.KNeighborsClassifier, accuracy_task(*digits)),
    ("digits, accuracy", sklearn.svm.SVC, accuracy_task(*digits)),
    ("tumours, accuracy", sklearn.linear_model.LogisticRegression, accuracy_task(*tumours)),
    (
        "500,000 x 20, variance",
        sklearn.decomposition.PCA,
        lambda model: model(5).fit(large).explained_variance_ratio_.sum(),
    ),
    (
        "500,000 x 20, inertia",
        sklearn.cluster.KMeans,
        lambda model: model(30, init=large[:30]).fit(large).inertia_ / len(large),
    ),
]

fastml.show_config()
print(f"\n{'':46}{'scikit-learn':>21}{'fastml':>21}")
for about, theirs, task in TASKS:
    with warnings.catch_warnings(action="ignore"):  # its logistic regression stops unconverged
        their_quality, their_time = measure(task, theirs)
    quality, our_time = measure(task, getattr(fastml, theirs.__name__))
    print(
        f"{theirs.__name__:22}{about:24}{their_quality:10.3f}{their_time:8.1f} ms"
        f"{quality:10.3f}{our_time:8.1f} ms{their_time / our_time:7.1f}x"
    )
