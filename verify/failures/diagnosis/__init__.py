"""Working out why a kernel failed."""
