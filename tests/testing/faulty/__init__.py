"""Plugins that each break their contract in one way. Each module's `FAULTS` has the message that each must get."""
