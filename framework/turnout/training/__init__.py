"""Assembling a job from its recipe, one optimizer step, and the loop around it."""
