"""Runs programs that were written for nvFuser, in any of its three generations."""

from fuser.compat.importer import install, uninstall

__all__ = ["install", "uninstall"]
