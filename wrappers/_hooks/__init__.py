"""Code that watches a run: episode hooks, video, and SB3 callbacks."""
