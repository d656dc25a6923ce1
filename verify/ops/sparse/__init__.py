"""`sparse_mla` and `compressed_mla`."""
