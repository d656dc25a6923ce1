"""Verifying one kernel: which cases it gets, the loop over them, and the summary."""
