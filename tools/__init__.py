"""The `fuser-opt` and `fuser-run` commands."""
