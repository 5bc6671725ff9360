"""Module decisions, copied to a trust registry until it agrees."""
