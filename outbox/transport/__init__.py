"""The HTTP clients, on libcurl and `requests`, with deadlines, authentication, signing and the address guard."""
