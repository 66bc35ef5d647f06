from fastml._lazy import finder

__getattr__ = finder(__name__, __path__[0])
