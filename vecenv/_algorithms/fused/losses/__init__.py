"""One file for each algorithm, with its loss and the loss's gradient."""
