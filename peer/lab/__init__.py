"""Swarms on one machine, the faults that they are put through, and the simulator."""
