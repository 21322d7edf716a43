"""What is done to each request and response, one feature to a file. `chain.py` puts them in order."""
