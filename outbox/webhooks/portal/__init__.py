"""The pages in which a customer manages its own endpoints."""
