"""Runs forests of segments. It knows nothing of questions, or of model families."""
