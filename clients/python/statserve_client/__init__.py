"""A Python client for statserve."""

from statserve_client.client import Client, Dataset
from statserve_client.errors import ProblemError, StatserveError, UnreachableError
from statserve_client.result import Result

__all__ = ["Client", "Dataset", "ProblemError", "Result", "StatserveError", "UnreachableError"]
