"""Checkpoints, and the network written once over the platform's ops."""
