"""`topk`, `indexer` and `indexer_loss`."""
