from outbox.files.models.conflict import Conflict
from outbox.files.models.node import Node
from outbox.files.models.op import PendingOp

__all__ = ["Conflict", "Node", "PendingOp"]
