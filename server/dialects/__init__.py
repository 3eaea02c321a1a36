"""Each wire dialect is a translation to plain System One bodies, and back from their responses."""
