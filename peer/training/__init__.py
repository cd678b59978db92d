"""`join`: the hooks on an optimizer, state transfer and checkpoints."""
