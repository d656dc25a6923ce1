"""The references as the harness runs them: a block at a time, with the rounding noise of every element."""
