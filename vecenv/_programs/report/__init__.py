"""`vecenv report`: from folders of runs to a table with intervals, and curves."""
