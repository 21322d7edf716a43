"""What the webhook adds to a Pod: trust, links and proxy variables."""
