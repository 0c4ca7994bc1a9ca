"""The built-in kernels. Each module here defines some fused operations, and `cpu` and `cuda` compute them."""
