from outbox.files.models.conflict import Conflict
from outbox.files.models.node import Node
from outbox.files.models.node import PathLock as PathLock
from outbox.files.models.op import PendingOp
from outbox.files.models.staged import StagedChunk as StagedChunk
from outbox.files.models.staged import StagingFolder as StagingFolder

__all__ = ["Conflict", "Node", "PendingOp"]
