"""Training with `peer` beside its rivals. benchmarks/README.md has the method."""
