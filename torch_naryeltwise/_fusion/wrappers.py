"""Pickles of release 0.1 name this module."""

from ..migrate.wrappers import FusedModel, Traced

__all__ = ["FusedModel", "Traced"]
