"""HTTP/1 and HTTP/2, from bytes to heads and back. Nothing here decides where a request goes."""
