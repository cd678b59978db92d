"""A torch.distributed job as one peer. Rank 0 runs the node, and tells the other ranks what to do."""
