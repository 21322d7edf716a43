"""One filter for each kind of key."""
