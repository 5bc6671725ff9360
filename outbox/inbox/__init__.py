"""Receiving other people's webhooks. See docs/inbox.md."""
