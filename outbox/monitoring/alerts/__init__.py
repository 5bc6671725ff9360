"""Alerts: what is found to be wrong, when that starts and clears, and who is told."""
