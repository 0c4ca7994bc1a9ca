"""Using a trained model: its exact loss on held-out data, and text sampled from it."""
