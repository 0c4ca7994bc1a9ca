"""The formats that a recipe can train on."""
