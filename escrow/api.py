"""Everything that an application calls. See docs/escrow.md."""

from escrow.errors import EscrowError, InsufficientFunds, InvalidHandler, InvalidTransfer, TransferConflict
from escrow.ledger import balance, correct, credit, debit
from escrow.orders import Ticket, Verdict, order_handler
from escrow.steering import approve, decline

__all__ = [
    "EscrowError",
    "InsufficientFunds",
    "InvalidHandler",
    "InvalidTransfer",
    "Ticket",
    "TransferConflict",
    "Verdict",
    "approve",
    "balance",
    "correct",
    "credit",
    "debit",
    "decline",
    "order_handler",
]
