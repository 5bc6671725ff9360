"""HTTP on `requests`: deadlines, auth, signing and the address guard. It knows nothing of Django."""
