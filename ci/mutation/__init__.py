"""The parts of ci/mutants.py: mutations, the kernels that get them, the test of equivalence, and the report."""
