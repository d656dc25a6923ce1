"""The rounding model: how far a correct kernel's results may lie from the exact ones."""
