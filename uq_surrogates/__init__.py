"""Surrogate models for costly simulators. The other estimators come from `meacd`, `nested_gp` and `tbcf`."""

from uq_surrogates.core.inputs import sample
from uq_surrogates.models.choice import Surrogate

__all__ = ["Surrogate", "sample"]
