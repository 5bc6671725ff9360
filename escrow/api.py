"""Everything that an application calls. See docs/escrow.md."""

from escrow.actions import abandon_verdict, approve, decline, dismiss, recover, retry_orders, retry_verdicts
from escrow.errors import EscrowError, InsufficientFunds, InvalidHandler, InvalidTransfer, TransferConflict
from escrow.ledger import balance, correct, credit, debit
from escrow.orders import Ticket, Verdict, order_handler

__all__ = [
    "EscrowError",
    "InsufficientFunds",
    "InvalidHandler",
    "InvalidTransfer",
    "Ticket",
    "TransferConflict",
    "Verdict",
    "abandon_verdict",
    "approve",
    "balance",
    "correct",
    "credit",
    "debit",
    "decline",
    "dismiss",
    "order_handler",
    "recover",
    "retry_orders",
    "retry_verdicts",
]
