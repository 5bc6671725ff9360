"""Remotes, messages and snapshots, and the engine that every kind of owed work runs on."""
