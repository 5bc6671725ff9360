"""Typed contracts for particular remotes."""
