import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.cluster import KMeans as ScikitKMeans
from threadpoolctl import threadpool_info, threadpool_limits

from fastml import KMeans
from fastml._ext import threads
from fastml._ext.products import back_project
from fastml._solvers.blas import serial_blas

X = np.random.default_rng(0).normal(size=(20_000, 12))


def centres():
    return KMeans(5, random_state=0, max_iter=5, tol=1e9).fit(X).cluster_centers_


@pytest.mark.skipif(not threads.has_openmp, reason="built without threads")
def test_threadpoolctl_and_one_thread_set_the_limit():
    available = threads.max_threads()
    with threadpool_limits(1):
        assert threads.max_threads() == 1
    with threads.one_thread():
        assert threads.max_threads() == 1
    assert threads.max_threads() == available


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_fits_after_both_libraries_used_threads():
    ScikitKMeans(2, n_init=1).fit(X)
    expected = centres()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(centres).get(timeout=60), expected)


def test_python_threads_fit_side_by_side():
    with ThreadPoolExecutor(8) as pool:
        results = [pool.submit(centres) for _ in range(8)]
    for result in results:
        assert_array_equal(result.result(), centres())


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timers")
def test_a_signal_stops_a_running_kernel():
    """The views repeat one value, so the product would run for hours in no memory."""

    def interrupt(*_):
        raise KeyboardInterrupt

    endless = np.broadcast_to(1.0, (10**7, 10**6))
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            weights = np.ones((len(endless), 1))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            back_project(endless, weights)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_serial_blas_nests_and_restores():
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before = blas_threads()
        with serial_blas:
            with serial_blas:
                pass
            assert blas_threads() <= {1}
        assert blas_threads() == before
