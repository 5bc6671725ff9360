"""Snapshots: whole and fresh, or not sent at all."""
