"""Alerts: finding problems, deciding when an alert starts and clears, and sending notifications."""
