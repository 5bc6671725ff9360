import random

import pytest
from django.db import transaction

from outbox import api
from outbox.models import Message
from outbox.testing import Response
from tests.support.helpers import emit

ANSWERS = [200] * 8 + [500, 410, 503, 401, Response(None), Response(429, headers={"Retry-After": "20"})]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_each_message_is_delivered_once_in_stream_order_or_discarded(crm, declare, clock, seed):
    declare(RETRY={"ATTEMPTS": 3}, CONCURRENCY=4)
    chance, accepted, streams = random.Random(seed), [], {}

    def answer(request):
        number = request.json()["n"]
        tries = sum(each.body == request.body for each in crm.requests)
        response = random.Random(f"{seed} {number} {tries}").choice(ANSWERS)
        if response == 200:
            accepted.append(number)
        return response

    def add():
        number = len(streams)
        streams[number] = chance.choice([None, "a", "b", "c"])
        emit(number, key=number, stream=streams[number], priority=chance.randrange(3))

    def some():
        return Message.objects.filter(key=chance.randrange(len(streams) + 1))

    def crash_after_claiming():
        with transaction.atomic():
            Message.objects.claim(some().filter(line="ready").take(1), seconds=25)

    crm.default = answer
    moves = [
        *[add] * 6,
        *[lambda: api.flush(timeout=0.3)] * 3,
        *[lambda: clock.shift(chance.choice([1, 30, 300]))] * 2,
        lambda: api.retry(some(), actor="ada"),
        lambda: api.discard(some(), actor="ada", reason="chosen"),
        lambda: api.set_mode("crm", chance.choice(["active", "active", "paused"]), actor="ada"),
        crash_after_claiming,
    ]
    for _ in range(120):
        chance.choice(moves)()
    api.set_mode("crm", "active", actor="ada")
    for _ in range(200):
        clock.shift(4000)
        api.retry(Message.objects.needing_attention(), actor="ada")
        api.flush()
        if not Message.objects.owed().exists():
            break

    discarded = {int(key) for key in Message.objects.filter(state="discarded").values_list("key", flat=True)}
    assert sorted(accepted) == sorted(streams.keys() - discarded)
    for name in "abc":
        sent = [request.json()["n"] for request in crm.requests if streams[request.json()["n"]] == name]
        assert sent == sorted(sent)
