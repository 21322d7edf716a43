"""Who may use which alias, and where a connection to it goes."""
