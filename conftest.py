def pytest_addoption(parser):
    parser.addoption("--without-peers", action="store_true", help="benchmark fastml alone")
