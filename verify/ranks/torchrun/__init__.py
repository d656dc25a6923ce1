"""Running on the ranks that torchrun started."""
