"""The kernels that kernvet verifies. Their implementations import nothing of the harness or the references.

`declared` holds their `@kernel` declarations and the adapters for other people's kernels; `planted` holds faults.
"""
