"""`vecenv sweep`: one `vecenv run --resume` for each seed and each combination of settings."""
