"""Using a saved agent: its policy, its layers around another environment, and its evaluation environment."""
