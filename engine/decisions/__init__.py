"""Typed requests, questions, answers and errors. No torch."""
