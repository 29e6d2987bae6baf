"""What the losses share: networks, samples, optimizers and the choice of actions."""
