"""What every layer needs: errors, files and storage, hardware, units, and PyTorch's private calls."""
