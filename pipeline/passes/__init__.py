"""The steps that turn one model into the next."""
