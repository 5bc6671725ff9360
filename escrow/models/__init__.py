from escrow.models.ledger import Account, Hold, Transfer
from escrow.models.ledger import Entry as Entry
from escrow.models.offers import BadRow as BadRow
from escrow.models.offers import Crossing, Order
from escrow.models.offers import Feed as Feed

__all__ = ["Account", "Crossing", "Hold", "Order", "Transfer"]
