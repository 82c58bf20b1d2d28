"""Matrix products on tensor cores: which are generated, with what fused in, and their tiles."""
