"""The `oneread` command: flags in, output out."""
