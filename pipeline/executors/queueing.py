"""From settings to an experiment's queue."""

import socket

from assets.settings import Experiment
from resources.cluster.outage import ServiceUnavailable
from resources.cluster.queue import ExternalRedis, NotStarted, PrivateRedis, Queue, RedisServer
from resources.errors import BadInput
from resources.files import sha256_of_json
from resources.home.layout import Home


def open_queue(experiment: Experiment, home: Home, *, may_start: bool = True) -> Queue:
    """Connects at once, so that a wrong address is refused as bad input. The caller closes it."""
    execution, settings = experiment.execution, experiment.execution.queue
    host = settings.listen_on or (socket.gethostname() if execution.executor == "slurm" else "127.0.0.1")
    server: RedisServer = (
        ExternalRedis(settings.url) if settings.url else PrivateRedis(home.queue, host if may_start else None)
    )
    # One Redis can serve many people, whose tickets mean nothing in each other's homes.
    queue = Queue(server, f"{experiment.family}:{sha256_of_json(str(home.root))[:12]}", settings.lease_seconds)
    try:
        queue.connect()
    except NotStarted:
        pass
    except ServiceUnavailable as error:
        raise BadInput(error.message, file=error.file, field=error.field) from None
    return queue
