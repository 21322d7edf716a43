"""One short story for each kind of stream, from its opening to its end."""
