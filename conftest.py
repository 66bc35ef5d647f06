import os

import numpy as np
import pytest

os.environ["MPLBACKEND"] = "Agg"  # no test opens a window


def pytest_addoption(parser):
    parser.addoption("--without-peers", action="store_true", help="benchmark fastml alone")
    parser.addoption("--leak-fits", type=int, default=40, help="per estimator in the leak test")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """``random_state=None`` draws from NumPy's global state, so no test is left to chance."""
    np.random.seed(0)  # noqa: NPY002


# Again for the test itself, which may or may not have been the one to build a shared fixture.
pytest_runtest_call = pytest_runtest_setup
