"""The Django project that the soak runs twice: with every kind of work, and as its peer for documents."""

HOME, PEER = "berlin", "paris"
# Seconds for a request, and for recording it. A lease is their sum.
TIMEOUT, LEASE_MARGIN = 2, 4
INBOX_SECRET = "whsec_" + "A" * 32
