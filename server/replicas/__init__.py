"""Several engines behind one port, each in a process that Ray Serve places and restarts."""
