"""What a network is made of. Each operation has a forward and a backward pass."""
