"""Hooks into Triton, TileLang and `torch.compile`: what a call compiles, and which autotune configuration it gets."""
