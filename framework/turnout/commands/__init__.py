"""What each command does, as a Python function. The command line is these and nothing more."""
