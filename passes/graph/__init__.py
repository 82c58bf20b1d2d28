"""Passes that rewrite a tensor graph before it is segmented."""
