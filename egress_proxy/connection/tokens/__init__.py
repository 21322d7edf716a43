"""Access tokens that the ramp fetches for an alias, and renews ahead of their end."""
