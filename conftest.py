import os

os.environ["MPLBACKEND"] = "Agg"  # no test opens a window


def pytest_addoption(parser):
    parser.addoption("--without-peers", action="store_true", help="benchmark fastml alone")
    parser.addoption("--leak-fits", type=int, default=40, help="per estimator in the leak test")
