"""Helpers that cause trouble, and read what the monitoring pages show about it."""

import html
import re

import django

from escrow import api as escrow
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.testing import practising
from outbox import api, testing
from outbox.core import jobs
from outbox.engine.runs import run_once
from outbox.transport.fakes import Response
from tests.support.helpers import emit_numbers
from tests.support.pages import MARKUP

OVERVIEW, ATTENTION = "/office/outbox/overview/", "/office/outbox/attention/"
ADMINS = ["ada@example.com"] if django.VERSION >= (6,) else [("Ada", "ada@example.com")]


def drain():
    return testing.drain(housekeeping=True)


def run_every_job():
    for job in jobs.registry.values():
        assert run_once(job) is not None, job.name


def park(receiver, count=1, remote="crm"):
    receiver.script(*[410] * count)
    messages = emit_numbers(count, remote)
    api.flush(timeout=120)
    return messages


def break_down(receiver, remote="crm"):
    receiver.default = 503
    emit_numbers(3, remote)
    api.flush()


def trouble_escrow():
    """One each: a crossing to review, a verdict not heard and parked, a failing order, and an unreadable offer."""

    @escrow.order_handler("casino", pending_path=ORDERS_PENDING_PATH, claim_path=ORDERS_CLAIM_PATH, accepts=["done"])
    def handle(ticket):
        raise ValueError(MARKUP)

    with practising("casino", REVIEW_ABOVE=100) as casino:
        casino._record_verdict = lambda *arguments: Response(410)
        casino.offer("cashout", MARKUP, 500, guid=f"large{MARKUP}")
        casino.offer("cashout", "@ada:example.com", 5, guid="unheard")
        casino.crossings[""] = {"guid": "", "state": "pending"}
        casino.order(guid="raising")
        drain()


def part(page, name):
    """The markup of the section or the row with this id, or nothing."""
    found = re.search(rf'<(\w+) id="{re.escape(name)}".*?</\1>', page, re.S)
    return found[0] if found else ""


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def links(markup):
    return [
        (words(text), html.unescape(url))
        for url, text in re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', markup, re.S)
    ]
