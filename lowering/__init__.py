"""From `sched` IR to GPU-level IR, and from there to CUDA C++."""
