"""`attention` and `varlen_attention`."""
