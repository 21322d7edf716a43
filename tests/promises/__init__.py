"""What the releases offered keeps working, and what they stored still opens. See README.md."""
