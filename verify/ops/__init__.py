"""The built-in ops: their records, their conventions and the mistakes that are usual for each."""
