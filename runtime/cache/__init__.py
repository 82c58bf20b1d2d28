"""Keeps plans and autotuned settings, in memory and on the disk."""
