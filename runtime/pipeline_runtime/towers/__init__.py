"""Models with one graph for images and one for texts, whose vectors share a space."""
