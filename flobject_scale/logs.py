"""What goes to stderr: plain lines, or on request one JSON object a line.

Libraries, child processes and users' functions also write there. So for JSON, stderr becomes a pipe to a relay process,
which wraps each line. A thread would lose the last words of a crash, and could wait for the GIL while a library that
holds it fills the pipe. The relay runs this file as a script, so it imports nothing from the package.
"""

import atexit
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

_LEVELS = {"error:": logging.ERROR, "warning:": logging.WARNING}  # by the first word of a line
_RELAY_SECONDS = 2  # to wait for the relay at exit; a child process may keep the pipe open for longer

_logger = logging.getLogger("flobject")
_json_stream: TextIO | None = None  # the real stderr, once logs are JSON


def is_json() -> bool:
    return _json_stream is not None


def write(line: str, level: int = logging.INFO, **fields: Any) -> None:
    """Write one line. In JSON it has `fields` too, and a leading "error:" or "warning:" becomes its level."""
    if is_json():
        _log(_logger, line, level, fields)
    else:
        print(line, file=sys.stderr, flush=True)


def pass_on(line: str) -> None:
    """Write a line of another command's log. A JSON record stays as it is."""
    if _json_stream and record_of(line):
        _json_stream.write(f"{line}\n")
    else:
        write(line)


def record_of(line: str) -> dict[str, Any]:
    """Parse a line of a JSON log. Any other line gives an empty dict."""
    with suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict) and {"time", "level", "message"} <= record.keys():
            return record
    return {}


def switch_to_json() -> None:
    """Turn all that this process and its children write to stderr into JSON, until it exits."""
    global _json_stream
    if is_json():
        return
    sys.stderr.flush()
    real_stderr = os.dup(2)
    _json_stream = os.fdopen(real_stderr, "w", buffering=1)
    _log_json_to(_json_stream)
    logging.captureWarnings(True)
    sys.excepthook = _log_fault
    threading.excepthook = lambda fault: _log_fault(fault.exc_type, fault.exc_value, fault.exc_traceback)

    reading_end, writing_end = os.pipe()
    # A session of its own keeps Ctrl-C from the relay, which must pass on what the command then says.
    relay = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=reading_end, stdout=subprocess.DEVNULL, start_new_session=True
    )
    os.dup2(writing_end, 2)
    os.close(reading_end)
    os.close(writing_end)

    @atexit.register
    def drain() -> None:
        """Close the pipe and wait for the relay, since a container ends with its first process."""
        sys.stderr.flush()
        os.dup2(real_stderr, 2)
        with suppress(subprocess.TimeoutExpired):
            relay.wait(_RELAY_SECONDS)


def _log_json_to(stream: TextIO) -> None:
    """Send this package's records, and the warnings of any library's logger, to a stream as JSON."""
    from pythonjsonlogger.json import JsonFormatter

    formatter = JsonFormatter(
        ["levelname", "name", "message"],
        rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
        timestamp="time",
    )
    handler = logging.StreamHandler(stream)
    handler.setFormatter(formatter)
    logging.root.addHandler(handler)
    _logger.setLevel(logging.INFO)


def _log(logger: logging.Logger, line: str, level: int, fields: dict[str, Any]) -> None:
    """Log a line at `level`, unless its first word names another."""
    first_word, _, rest = line.partition(" ")
    if first_word.lower() in _LEVELS:
        logger.log(_LEVELS[first_word.lower()], rest, extra=fields)
    else:
        logger.log(level, line, extra=fields)


def _log_fault(kind: type[BaseException], error: Any, trace: Any) -> None:
    """Log an exception that nothing caught, with its traceback in the same record."""
    _logger.critical("%s: %s", kind.__name__, error, exc_info=(kind, error, trace))


def _relay() -> None:
    """Log each line of stdin, until all who write there have gone."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process of a job
    _log_json_to(sys.stderr)
    for data in sys.stdin.buffer:
        if line := data.decode(errors="backslashreplace").rstrip():
            _log(_logger.getChild("stderr"), line, logging.INFO, {})


if __name__ == "__main__":
    _relay()
