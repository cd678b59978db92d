"""What `peer run` trains: built-in tasks, and the form of a user's own."""

from peer.tasks.task import Options, Shard, Task

__all__ = ["Options", "Shard", "Task"]
