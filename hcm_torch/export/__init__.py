"""Results in the file formats that other tools read."""
