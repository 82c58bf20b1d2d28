"""From one scheduled kernel to a `gpu.func`."""
