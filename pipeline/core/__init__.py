"""The types, the cache and the errors that every other package shares."""
