"""Admin pages. They register on Django's default site; call `register` for a site of your own."""

from django.contrib import admin

from escrow.admin.ledger import AccountAdmin, TransferAdmin
from escrow.admin.offers import BadRowAdmin, CrossingAdmin, FeedAdmin, OrderAdmin
from escrow.models import Account, BadRow, Crossing, Feed, Order, Transfer
from outbox.admin.base import register_pages

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    pages = {
        Account: AccountAdmin,
        Transfer: TransferAdmin,
        Crossing: CrossingAdmin,
        Order: OrderAdmin,
        Feed: FeedAdmin,
        BadRow: BadRowAdmin,
    }
    register_pages(site, pages)


register(admin.site)
