"""What other packages add: their passes, and the expansion of their ops."""
