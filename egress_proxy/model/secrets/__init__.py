"""What a Secret holds for an alias, and which hosts it may go to."""
