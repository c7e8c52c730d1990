"""Pickles of release 0.1 name this module."""

from ..migrate.reloading import ReloadingTracer

__all__ = ["ReloadingTracer"]
