"""Builders of GPU-level ops. They know nothing of schedules."""
