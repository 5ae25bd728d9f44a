"""What a sample is made of: an image, a text or plain tensors."""
