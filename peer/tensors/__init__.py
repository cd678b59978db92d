"""Weights as numbers: manifests, fragments, codecs and sums. Nothing here knows of the network."""
