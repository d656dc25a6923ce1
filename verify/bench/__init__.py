"""Timing kernels."""
