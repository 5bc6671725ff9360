"""Helpers that every other package uses. They do not depend on remotes or HTTP."""
