"""Lower ATen operators, captured from a module or read from a file, to our graph."""
