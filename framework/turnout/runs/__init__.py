"""What a run keeps on disk, and the processes that write it."""
