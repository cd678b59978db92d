"""Membership, neighbours, exchanges and rounds, with no I/O, clock or tensors of their own."""
