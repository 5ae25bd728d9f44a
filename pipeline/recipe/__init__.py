"""Recipes: their schema, their files, and the messages for their mistakes."""
