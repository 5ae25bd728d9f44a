"""From a dataset's labels to a model's classes."""
