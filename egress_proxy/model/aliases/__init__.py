"""What a Service declares: its annotations, how they are parsed, and the table of all aliases."""
