"""Fits on a cluster of worker processes, which this file starts on the loopback address."""

import os

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

from fastml import PCA, KMeans, LogisticRegression


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, **options)
    with cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def X(client):
    return da.random.default_rng(0).normal(size=(6000, 5), chunks=(500, 5)).persist()


class KillOneWorker:
    """A callback that ends one of the cluster's workers after the second iteration."""

    def __init__(self, client):
        self.client, self.iterations, self.victim = client, 0, None

    def setup(self, estimator, context): ...

    def teardown(self, estimator, context): ...

    def on_fit_task_begin(self, estimator, context): ...

    def on_fit_task_end(self, estimator, context):
        self.iterations += 1
        if self.iterations == 2:
            holdings = self.client.has_what()
            self.victim = max(holdings, key=lambda worker: len(holdings[worker]))
            self.client.run(os._exit, 1, workers=[self.victim], on_error="ignore")


def test_results_equal_those_in_memory(X):
    y = X[:, 0] + da.sin(40 * X[:, 1]) > 0
    local = X.compute()
    assert_allclose(PCA(2).fit(X).components_, PCA(2).fit(local).components_, atol=1e-9)
    model = LogisticRegression(tol=1e-8).fit(X, y)
    assert_allclose(
        model.coef_, LogisticRegression(tol=1e-8).fit(local, y.compute()).coef_, atol=1e-4
    )
    assert_array_equal(model.predict(X).compute(), model.predict(local))


def test_a_worker_killed_in_mid_fit_changes_nothing(client, X):
    def model():
        return KMeans(4, init=np.eye(4, 5), tol=1e-3)

    expected = model().fit(X)
    killer = KillOneWorker(client)
    survivor = model().set_callbacks(killer).fit(X)
    assert killer.victim not in client.has_what()
    assert survivor.n_iter_ == expected.n_iter_ > 2
    assert_array_equal(survivor.cluster_centers_, expected.cluster_centers_)
