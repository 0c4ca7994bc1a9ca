"""The GPT shell, and the plain PyTorch layers that define its mathematics."""
