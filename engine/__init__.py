"""`Engine`, and the parts behind it."""
