"""The figures, one type per module. Each function returns a `Canvas` and writes no file."""
