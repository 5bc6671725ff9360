"""Everything that an application calls. See docs/escrow.md."""

from escrow.accounts import lock_accounts
from escrow.actions import abandon_verdict, approve, decline, dismiss, retry_orders, retry_verdicts
from escrow.errors import (
    EscrowError,
    HoldClosed,
    InsufficientFunds,
    InvalidHandler,
    InvalidTransfer,
    TransferConflict,
    UnknownAccount,
)
from escrow.holds import capture, release, reserve
from escrow.ledger import available, balance, correct, credit, debit, transfer
from escrow.orders import Ticket, Verdict, order_handler
from escrow.recovery import recover
from escrow.wallets import LedgerWallet, Wallet

__all__ = [
    "EscrowError",
    "HoldClosed",
    "InsufficientFunds",
    "InvalidHandler",
    "InvalidTransfer",
    "LedgerWallet",
    "Ticket",
    "TransferConflict",
    "UnknownAccount",
    "Verdict",
    "Wallet",
    "abandon_verdict",
    "approve",
    "available",
    "balance",
    "capture",
    "correct",
    "credit",
    "debit",
    "decline",
    "dismiss",
    "lock_accounts",
    "order_handler",
    "recover",
    "release",
    "reserve",
    "retry_orders",
    "retry_verdicts",
    "transfer",
]
