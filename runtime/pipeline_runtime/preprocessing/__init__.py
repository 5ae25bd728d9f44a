"""Turning texts, images and recordings into a model's inputs, by settings that are plain data."""
