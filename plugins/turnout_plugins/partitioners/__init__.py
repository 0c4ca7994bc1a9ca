"""Which samples each step draws, and which data rank reads each of them."""
