"""Records each rank's collectives in a journal, and finds mismatches and deadlocks in the journals."""
