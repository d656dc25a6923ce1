"""Scoring kernvet itself on planted faults and correct kernels."""
