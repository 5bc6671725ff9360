"""Documents that two real installations propose, publish to, and judge. One is restored from a backup."""

from collections import Counter, defaultdict
from datetime import timedelta

from django.conf import settings

from outbox.core.backoff import RetryPolicy
from outbox.documents import api, kinds, repairs
from outbox.documents.models import Document, Envelope, Repair
from outbox.models import AuditEntry
from outbox.transport.signing import new_secret
from tests.soak.project import HOME, PEER, journal
from tests.soak.work.base import Violation, Work, digest
from tests.soak.work.restoring import Restorer

OTHER = {HOME: PEER, PEER: HOME}
# An update starts with what the other side is to do with it.
FATES = (*["admit"] * 11, *["reject"] * 3, "later admit", "later reject")


class Documents(Work):
    name = "documents"
    jobs = ("documents.deliver",)
    fault_rate, backlog = 0.3, 100

    def install(self):
        api.gate(self.judge)
        kinds.Documents.retry = kinds.Repairs.retry = RetryPolicy(base=0.5, cap=2)
        repairs.COMPARE_EVERY = timedelta(seconds=10)

    def judge(self, envelope):
        journal.note("judged", update=label(envelope.update))
        return api.Later() if bytes(envelope.update).startswith(b"later") else answer_to(envelope)

    def ask(self, rng):
        newest = list(Document.objects.order_by("-pk")[:4])
        if not any(each.proposed_here for each in newest) or rng.random() < 0.03:
            newest = [api.propose(OTHER[settings.SOAK["node"]], title="Minutes")]
        document = rng.choice(newest)
        for _ in range(rng.choice([1, 1, 3])):
            update = f"{rng.choice(FATES)}:".encode() + rng.randbytes(rng.choice([50, 50, 50, 20_000]))
            api.publish(document, update)
            journal.note(self.name, document=str(document.uid), update=label(update))

    def between(self, rng, *, quiet):
        for envelope in Envelope.objects.undecided():
            api.decide(envelope, answer_to(envelope))

    def owed(self):
        healing = Repair.objects.owed().exclude(document=None)
        return [Document.objects.owed(), Envelope.objects.owed(), Envelope.objects.undecided(), healing]

    def stored(self):
        logs = {str(each.uid): list(map(label, api.updates(each))) for each in Document.objects.all()}
        states = {label(each.update): each.state for each in Envelope.objects.all()}
        details = AuditEntry.objects.filter(action="healed").values_list("detail", flat=True)
        healed = sum(map(Counter, details), Counter())
        judged = [each["update"] for each in journal.read("judged")]
        return {"logs": logs, "states": states, "judged": judged, "healed": healed}

    def serve(self, soak):
        self.peer, shared = soak.peer, {"path": "/documents/", "SIGNING_SECRETS": [new_secret()]}
        soak.add_remote(PEER, soak.peer.port, self, **shared)
        soak.add_remote(HOME, soak.home.port, self, of=PEER, **shared)
        self.restorer = Restorer(soak.peer, self.name, label)

    def stir(self, rng):
        self.restorer.stir()

    def heard(self):
        return self.peer.get("records")[self.name]

    def check(self, asked, stored, heard):
        survived = [
            each for each in heard["asked"] if not each.get("may_be_lost") or each["update"] in stored["states"]
        ]
        published, sides = {HOME: asked, PEER: survived}, {HOME: stored, PEER: heard["stored"]}
        senders = {each["update"]: node for node, updates in published.items() for each in updates}
        wanted = defaultdict(list)
        for each in [*asked, *survived]:
            if fate(each["update"]) == "admitted":
                wanted[each["document"], senders[each["update"]]].append(each["update"])

        for node, side in sides.items():
            found = defaultdict(list)
            for document, updates in side["logs"].items():
                for update in updates:
                    found[document, senders.get(update, "nobody")].append(update)
            for document, sender in sorted(wanted.keys() | found.keys()):
                should, does = wanted.get((document, sender), []), found.get((document, sender), [])
                if should != does:
                    detail = f"{len(does)} updates from {sender} that are not the {len(should)} published"
                    yield Violation("document logs differ", f"{document} at {node} has {detail}")
            judged = Counter(side["judged"])
            for update, sender in senders.items():
                if (state := side["states"].get(update, "absent")) != fate(update):
                    yield Violation("envelope misanswered", f"{update} from {sender} is {state} at {node}")
                if judged[update] > 1:
                    yield Violation("envelope judged twice", f"{update} from {sender}, at {node}")

    def count(self, asked, stored, heard):
        judged = [*stored["judged"], *heard["stored"]["judged"]]
        return {
            "documents": len(stored["logs"]),
            "updates sent": len(heard["stored"]["judged"]),
            "received": len(stored["judged"]),
            "rejected": sum(fate(update) == "rejected" for update in judged),
            "answered late": sum(update.startswith("later") for update in judged),
            "restores": self.restorer.restores,
            "own updates fetched back": heard["stored"]["healed"].get("ours", 0),
            "rollbacks": stored["undone"] + heard["stored"]["undone"],
        }


def label(update):
    return f"{bytes(update).partition(b':')[0].decode()} {digest(update)}"


def fate(update):
    return "rejected" if "reject" in update else "admitted"


def answer_to(envelope):
    return api.Admit() if fate(label(envelope.update)) == "admitted" else api.Reject("As it asks.")
