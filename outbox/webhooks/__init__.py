"""Webhooks for the customers of an application. See docs/webhooks.md."""
