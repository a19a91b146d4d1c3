"""Pickling a user's object for workers that cannot import its module."""

import inspect
from contextlib import ExitStack
from typing import Any


def pickled_by_value(value: Any) -> bytes:
    """Return a pickle with the code of a function, class or instance, and of what it uses from its own module."""
    from ray import cloudpickle

    module = inspect.getmodule(value)
    with ExitStack() as restore:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            restore.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)
