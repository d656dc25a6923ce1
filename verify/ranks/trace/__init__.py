"""A journal of each rank's collectives, from which mismatches and deadlocks are proved."""
