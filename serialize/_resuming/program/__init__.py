"""`vecenv run --resume`: each call of `learn` is a run of its own, and the program's files follow."""
