"""One reader for each format. Each returns its name, or None if the file is not its own."""
