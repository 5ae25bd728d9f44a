"""What the passes that learn from unlabelled samples share. Its modules import torch."""
