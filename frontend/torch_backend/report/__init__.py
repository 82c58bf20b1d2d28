"""`fuser.report`: what the backend makes of a model.

`tracing` gets a model's graphs without changing it, `describing` reads each graph's plan, and
`reports` holds the result.
"""

from fuser.frontend.torch_backend.report.reports import Report
from fuser.frontend.torch_backend.report.tracing import report

__all__ = ["Report", "report"]
