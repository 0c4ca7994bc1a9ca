"""What surrounds training: processes, signals, the run folder and the terminal."""
