"""The DIDComm v2.1 binding of Trust Tasks. Its modules need the extra `didcomm`, so import them only where used."""
