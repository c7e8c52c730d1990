"""`fuse`, `explain` and the back end. docs/architecture.md has a tour of this package."""

from .eager.entry import fuse
from .eager.explain import explain
from .eager.overrides import restore

__all__ = ["explain", "fuse", "restore"]
