"""Pickles of release 0.1 name this module."""

from ..migrate.sites import Concatenation, Eltwise, FusedSum, Normalize, Shortcut, TermLayout

__all__ = ["Concatenation", "Eltwise", "FusedSum", "Normalize", "Shortcut", "TermLayout"]
