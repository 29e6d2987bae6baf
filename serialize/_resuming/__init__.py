"""`resumable_learn`: a run that goes on where it was killed, bit for bit."""
