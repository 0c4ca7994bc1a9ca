"""Fused operations. Each module here defines some, and `cpu` and `cuda` give them kernels."""
