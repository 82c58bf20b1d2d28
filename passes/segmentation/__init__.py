"""Decides which ops share a kernel: `seeds` makes small legal groups, `merging` joins them."""
