"""With this folder on PYTHONPATH, the store operations of all processes are numbered, and one of them is fatal.

DYING is JSON: {"journal": file, "below": folder, "at": number,
 "side": "before" or "after", "victim": "driver" or "writer"}.
The first line of the journal is the driver's process id, and each later line an operation.
"""

import fcntl
import json
import os
import signal

from flobject_scale.store.folder import Folder

PLAN = json.loads(os.environ["DYING"])

with open(PLAN["journal"], "a") as opened:
    if not opened.tell():
        print(os.getpid(), file=opened)


def watched(operation):
    def wrapper(folder, path, *data):
        if path.startswith("lease/") or not path.startswith(PLAN["below"]):
            return operation(folder, path, *data)
        with open(PLAN["journal"], "r+") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            driver, *earlier = journal.read().splitlines()
            print(operation.__name__, path, file=journal)

        def die_if(side):
            if (len(earlier), side) == (PLAN["at"], PLAN["side"]):
                os.kill(int(driver) if PLAN["victim"] == "driver" else os.getpid(), signal.SIGKILL)

        die_if("before")
        result = operation(folder, path, *data)
        die_if("after")
        return result

    return wrapper


Folder.write, Folder.create, Folder.delete = map(watched, (Folder.write, Folder.create, Folder.delete))


def delete_one_by_one(folder, paths):
    """A storage that deletes many files may be stopped after any of them."""
    for path in sorted(paths):
        folder.delete(path)


Folder.delete_many = delete_one_by_one
