"""Snapshots: pushes of a complete, current state. A failed push is dropped, and is never retried."""
