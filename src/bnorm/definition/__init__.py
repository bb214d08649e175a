"""What batch normalization is, whoever computes it."""
