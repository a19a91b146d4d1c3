"""Loading a user's function, on the driver and again on each worker. Only a caller names one, and never a store."""

import contextlib
import hashlib
import importlib
import inspect
import os
import pickle
import secrets
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from flobject_scale.columns.reference import Reference
from flobject_scale.errors import ColumnError, MissingInputError, UsageError
from flobject_scale.stages.columns import Frames, options_of

USER_FAULTS = (Exception, SystemExit)  # a script's `sys.exit` must not end a worker

# A traceback passes through these before it reaches the user's code.
_OWN_FILES = (os.path.dirname(__file__), os.path.dirname(importlib.__file__), contextlib.__file__, "<frozen")


class UserFunction:
    """A user's function or class. It travels to workers as the means to load it, and each of them does so once."""

    def __init__(self, target: Any, name: str, origin: str, reload: Callable[[], Any] | None) -> None:
        """Wrap a function or class. `name` is used unless it declares its own, and `origin` is for messages.

        `reload` returns the target in another process. Without it, the target is pickled.
        """
        if not callable(target):
            raise UsageError(f"{origin} is not a function or a class")
        self.options = options_of(target)
        self.name = self.options.name or name
        self.origin = origin  # such as "colours.py:greenness", without the folder, which differs in a job
        self.code_digest = _code_digest(target)
        self._target = target
        self._reload = reload
        self._key = secrets.token_hex(8)  # shared by its copies on workers

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the means to load the target, and not the target, which a worker may be unable to import."""
        if self._reload is None:
            from flobject_scale.cluster.pickling import pickled_by_value

            with _as_column_error(f"{self.name} cannot be sent to workers; give it as FILE.py:NAME, or use workers=0"):
                self._reload = partial(pickle.loads, pickled_by_value(self._target))
        return vars(self) | {"_target": None}

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._key == other._key

    @lru_cache(maxsize=1)  # noqa: B019  # one at a time, since it may hold a model
    def started(self) -> Callable[[Frames], Any]:
        """Return what to call with each batch: the function, or this process's instance of the class."""
        target: Any = self._target
        if target is None and self._reload:
            with _as_column_error(f"a worker cannot load {self.origin}"):
                target = self._reload()
        with _as_column_error(f"{self.name} cannot start"):
            return target() if isinstance(target, type) else target

    @classmethod
    def release(cls) -> None:
        """Free the instance that `started` has cached in this process, along with any model that it holds."""
        cls.started.cache_clear()


def load_function(given: str | Callable[..., Any]) -> UserFunction:
    """Return the function that FILE.py:NAME or MODULE:NAME names, or that is given itself. This runs the file."""
    if callable(given):
        name = getattr(given, "__name__", type(given).__name__)
        return UserFunction(given, name, f"{getattr(given, '__module__', '')}:{name}", reload=None)

    reference = Reference.parse(str(given))
    if reference.is_file:
        path = os.path.abspath(os.path.expanduser(reference.location))
        if not os.path.isfile(path):
            raise MissingInputError(f"there is no file {path}")
        with _as_column_error(f"cannot read {path}"):
            load = partial(_from_source, Path(path).read_bytes(), path, reference.name)
    else:
        load = partial(_from_module, reference.location, os.getcwd(), reference.name)
    with _as_column_error(f"cannot load {reference}"):
        target = load()
    return UserFunction(target, reference.name, os.path.basename(str(reference)), load)


def describe_fault(error: BaseException) -> str:
    """Return an exception of a user's code in one line, with the last line that it reached in the user's file."""
    text = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    calls = traceback.extract_tb(error.__traceback__)
    outside_calls = [call for call in calls if not call.filename.startswith(_OWN_FILES)]
    if not outside_calls:
        return text
    user_file = outside_calls[0].filename  # later files are libraries that it called
    last = [call for call in outside_calls if call.filename == user_file][-1]
    return f"{text} ({os.path.basename(last.filename)}, line {last.lineno})"


@contextlib.contextmanager
def _as_column_error(context: str) -> Iterator[None]:
    """Turn any exception of a user's code into a `ColumnError` whose message starts with `context`."""
    try:
        yield
    except USER_FAULTS as error:
        raise ColumnError(f"{context}: {describe_fault(error)}") from error


def _from_source(source: bytes, path: str, name: str) -> Any:
    """Run a file's text as a module, and return one of its names. Workers may not have the file itself."""
    _allow_imports_from(os.path.dirname(path))
    module = types.ModuleType(f"_flobject_column_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses and `inspect` look for it there
    exec(compile(source, path, "exec"), vars(module))
    return _attribute(module, name)


def _from_module(module_name: str, working_folder: str, name: str) -> Any:
    """Import a module, which may be in the caller's working folder, and return one of its names."""
    _allow_imports_from(working_folder)
    return _attribute(importlib.import_module(module_name), name)


def _attribute(module: types.ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        raise NameError(f"it defines no {name}")
    return getattr(module, name)


def _allow_imports_from(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's files hide no library
    importlib.invalidate_caches()


def _code_digest(target: Any) -> str:
    """Return a digest of a function's or class's own text, or nothing if it has none, as at a prompt."""
    try:
        text = inspect.getsource(target)
    except (OSError, TypeError):
        return ""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
