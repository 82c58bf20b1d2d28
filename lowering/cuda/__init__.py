"""From a `gpu.func` to CUDA C++, with the device functions of `prelude/`."""
