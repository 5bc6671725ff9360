"""What every kind of owed work shares. It knows nothing of remotes, messages or HTTP."""
