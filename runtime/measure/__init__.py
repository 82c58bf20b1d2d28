"""Times plans and their kernels."""
