"""Exported models: their file, and the callable that is loaded from it.

Loading has to be quick, so nothing here imports the passes or parses IR until it must compile.
"""
