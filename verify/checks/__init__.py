"""The checks, one to a module, and what puts a case through them."""
