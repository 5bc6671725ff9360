"""A ledger, and the crossings and orders that move its money exactly once."""
