"""Evaluates IR in torch, as the oracle for tests and for `validate`."""
