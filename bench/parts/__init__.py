"""The parts that `--part` chooses among. Each function times one on a `Run`, and records its figures."""
