"""Context-parallel attention."""
