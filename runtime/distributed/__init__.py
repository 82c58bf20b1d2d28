"""Runs sharded fusions on the ranks of `torch.distributed`."""
