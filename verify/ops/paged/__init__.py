"""The op `paged_attention`."""
