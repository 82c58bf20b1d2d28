"""The `fusion`, `sched` and `cuda` dialects, and the index expressions they share."""
