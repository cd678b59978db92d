"""Callbacks that make a Lightning or a Transformers trainer a peer. Each needs its own extra."""
