"""Faults for Python tests that run under `softverbs run` or `softverbs check`."""

from .faults import Fault, Faults

__all__ = ["Fault", "Faults"]
