"""One module a system. Its `train(job, task)` meets the other peers, then yields a `Trainer`."""
