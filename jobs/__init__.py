"""Built-in job files, their samples and the shipped weights."""
