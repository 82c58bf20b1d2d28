"""What the host computes by calling torch."""
