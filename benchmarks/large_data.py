"""Fits on a local Dask cluster.

memory   data several times the workers' memory limit, with each fit's peak memory
speed    data held in the workers, for fastml or for dask-ml; run it once for each
traffic  each estimator's passes, and the bytes that a chunk receives and returns in all of them
"""

import argparse
import resource
import time
from unittest import mock

import cloudpickle
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

N_WORKERS, N_FEATURES, N_CLUSTERS = 2, 50, 16


def dataset(n_rows, chunk_rows):
    X = da.random.default_rng(0).random((n_rows, N_FEATURES), chunks=(chunk_rows, -1))
    X = (X - 0.5) * np.linspace(6, 1, N_FEATURES)
    noise = da.random.default_rng(1).logistic(size=n_rows, chunks=chunk_rows)
    return X, (X @ np.linspace(-0.3, 0.3, N_FEATURES) + noise > 0).astype(int)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3  # Linux counts kilobytes


def memory(client, options):
    import fastml

    limit = N_WORKERS * options.worker_megabytes
    X, y = dataset(int(options.times * limit * 1e6 / (8 * N_FEATURES)), 50_000)
    print(f"{X.nbytes / 1e6:.0f} MB of data; the workers may use {limit} MB together")
    for model in fastml.LinearRegression(), fastml.PCA(5), fastml.LogisticRegression():
        start = time.perf_counter()
        model.fit(X, y)
        print(
            f"{model!r:24}{time.perf_counter() - start:7.1f} s   peak: workers "
            f"{sum(client.run(peak_megabytes).values()):.0f} MB, client {peak_megabytes():.0f} MB"
        )


def speed(client, options):
    X, y = client.persist(dataset(options.rows, options.rows // 8))
    wait([X, y])
    client.rebalance()  # a worker that happens to hold an extra chunk would slow every pass
    local, signs = X.compute(), 2 * y.compute() - 1
    start = local[:N_CLUSTERS]
    if options.library == "fastml":
        from fastml import PCA, KMeans, LogisticRegression
    else:
        from dask_ml.cluster import KMeans
        from dask_ml.decomposition import PCA
        from dask_ml.linear_model import LogisticRegression
    # Its default, ADMM, is slower than this and stops further from the optimum.
    solver = {} if options.library == "fastml" else {"solver": "lbfgs"}

    def log_loss(model):
        coef = np.ravel(model.coef_)
        return np.logaddexp(0, -signs * (local @ coef + model.intercept_)).sum() + coef @ coef / 2

    def inertia(model):
        centres = model.cluster_centers_
        return ((centres**2).sum(1) - 2 * local @ centres.T).min(1).sum() + (local**2).sum()

    def lost_variance(model):
        return local.var(0).sum() - (local @ model.components_.T).var(0).sum()

    for model, loss in [
        (LogisticRegression(**solver), log_loss),
        (KMeans(N_CLUSTERS, init=start, max_iter=20, tol=0), inertia),
        (PCA(10, svd_solver="full"), lost_variance),
    ]:
        times = []
        for _ in range(4):  # the first fit also imports the library in the workers
            began = time.perf_counter()
            model.fit(X, y)
            times.append(time.perf_counter() - began)
        seconds = np.median(times[1:])
        print(f"{type(model).__name__:20}{seconds:7.2f} s   loss {loss(model):.8g}", flush=True)


def traffic(client, options):
    import fastml as fm
    from fastml._data.dask_rows import DaskRows

    X, y = client.persist(dataset(options.rows, options.rows // 8))
    X = X + 3  # counts cannot be negative
    reduce, sizes = DaskRows.reduce, []

    def measured(rows, summarise, *args, **kwargs):
        summary = reduce(rows, summarise, *args, **kwargs)
        sizes.append([len(cloudpickle.dumps(part)) / 1e3 for part in (args, summary)])
        return summary

    models = [
        *(fm.StandardScaler(), fm.GaussianNB(), fm.MultinomialNB(), fm.PCA(10)),
        *(fm.FactorAnalysis(5), fm.LinearDiscriminantAnalysis()),
        *(fm.QuadraticDiscriminantAnalysis(), fm.Ridge(), fm.LinearRegression(), fm.Lasso(0.01)),
        *(fm.LogisticRegression(), fm.LinearSVC()),
        fm.KMeans(N_CLUSTERS, max_iter=20, random_state=0),
        fm.GaussianMixture(4, random_state=0),
    ]
    print(f"{'':32}{'passes':>7}{'kB out':>10}{'kB back':>10}{'iterations':>12}")
    with mock.patch.object(DaskRows, "reduce", measured):
        for model in models:
            sizes.clear()
            iterations = np.max(getattr(model.fit(X, y), "n_iter_", None) or 1)
            sent, returned = np.sum(sizes, axis=0)
            name = type(model).__name__
            print(f"{name:32}{len(sizes):7}{sent:10.0f}{returned:10.0f}{iterations:12}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["memory", "speed", "traffic"])
    parser.add_argument("--library", choices=["fastml", "dask-ml"], default="fastml")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--worker-megabytes", type=int, default=600)
    parser.add_argument("--times", type=float, default=4.2, help="data over the memory limit")
    options = parser.parse_args()
    limit = options.worker_megabytes * 10**6 if options.test == "memory" else "auto"
    cluster = LocalCluster(
        n_workers=N_WORKERS,
        threads_per_worker=1,
        memory_limit=limit,
        host="127.0.0.1",
        dashboard_address=None,
    )
    with cluster, Client(cluster) as client:
        {"memory": memory, "speed": speed, "traffic": traffic}[options.test](client, options)


if __name__ == "__main__":
    main()
