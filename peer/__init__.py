"""PyTorch training across machines, with no coordinator."""
