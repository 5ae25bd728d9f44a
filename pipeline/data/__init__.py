"""From a source's rows to cached, preprocessed batches."""
