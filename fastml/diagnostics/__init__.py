"""Why a model is bad, in one call."""

from fastml._namespace import publish
from fastml.diagnostics._diagnose import Diagnosis, diagnose
from fastml.diagnostics._objective import ObjectiveDiagnosis, diagnose_objective

__all__ = ["Diagnosis", "ObjectiveDiagnosis", "diagnose", "diagnose_objective"]
__getattr__ = publish(__name__)
