"""Remotes: their configuration, secrets and health, how they are found, and what staff do to them."""
