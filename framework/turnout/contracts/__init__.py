"""One module for each kind of plugin: what it gets, and what it must give."""
