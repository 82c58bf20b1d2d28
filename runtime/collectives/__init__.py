"""Communication among the ranks of a mesh, through `torch.distributed`."""
