"""What a run found: as data, and as text, JSON, JUnit XML and HTML."""
