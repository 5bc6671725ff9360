from escrow.models.ledger import Account, Entry, Transfer
from escrow.models.offers import BadRow, Crossing, Feed, Order

__all__ = ["Account", "BadRow", "Crossing", "Entry", "Feed", "Order", "Transfer"]
