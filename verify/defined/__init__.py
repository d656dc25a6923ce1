"""Ops that are defined by a formula and its axes."""
