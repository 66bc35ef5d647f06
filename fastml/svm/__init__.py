"""Support vector machines."""

from fastml._namespace import publish
from fastml.svm._linear import LinearSVC, LinearSVR
from fastml.svm._subgradient import SubgradientSVC
from fastml.svm._svc import SVC
from fastml.svm._svr import SVR

__all__ = ["SVC", "SVR", "LinearSVC", "LinearSVR", "SubgradientSVC"]
__getattr__ = publish(__name__)
