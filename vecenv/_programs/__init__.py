"""Whole programs that were written for SB3: running them on vecenv, unedited."""
