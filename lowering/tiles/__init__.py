"""The passes from the `tile` dialect to the `ptx` dialect."""
