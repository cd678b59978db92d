"""Training algorithms. They see neighbours only as edges that carry one message each way."""
