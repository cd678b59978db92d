"""The daemon's own protocol and algorithms on virtual time and in-memory links, from a seed."""
