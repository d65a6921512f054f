"""Importing the client changes no process-wide state."""

import subprocess
import sys

_IMPORT_EVERYTHING = """
import csv, gc, logging, resource, socket, sys
import kafka

loggers = [logging.root, *map(logging.getLogger, list(logging.root.manager.loggerDict))]

def get_state():
    return (
        [(log.name, log.level, log.propagate, log.handlers[:], log.filters[:]) for log in loggers],
        [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")],
        logging.root.manager.disable, csv.field_size_limit(), sys.getrecursionlimit(),
        sys.getswitchinterval(), gc.get_threshold(), socket.getdefaulttimeout(),
    )

before = get_state()
from sidstream import *
Producer().close()
assert "sidstream.kafka.client" in sys.modules
assert get_state() == before
"""


def test_importing_the_client_changes_no_logger_or_limit():
    subprocess.run([sys.executable, "-c", _IMPORT_EVERYTHING], check=True)
