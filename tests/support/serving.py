"""The real `flobject serve`, on a free port."""

import json
import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.stores import FLOBJECT


@contextmanager
def served(uri, *options, env=None):
    command = [FLOBJECT, "serve", "--store", str(uri), "--port=0", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | (env or {})) as server:
        try:
            yield SimpleNamespace(url=json.loads(server.stdout.readline())["url"], pid=server.pid)
        finally:
            server.terminate()
