"""The Ray Jobs API."""

import asyncio
import logging
import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tenacity import Retrying, retry_if_exception_message, stop_after_delay, wait_fixed

from flobject_scale.cluster.session import environment
from flobject_scale.errors import FlobjectError, UsageError

PREFIX = "flobject-"
_PACKAGE = Path(__file__).parents[1]
_SECONDS_BETWEEN_LOOKS = 1
# A cluster that has just started answers before it can take jobs.
_UNTIL_AGENT_IS_UP = Retrying(
    retry=retry_if_exception_message(match=".*No available agent"),
    stop=stop_after_delay(60),
    wait=wait_fixed(1),
    reraise=True,
)


@dataclass(frozen=True)
class SubmittedJob:
    """One submitted command, as the cluster reports it."""

    id: str
    status: str  # pending, running, succeeded, failed or stopped
    exit_code: int | None  # None until it has ended
    started: float | None  # seconds since 1970
    command: str
    message: str


class Jobs:
    """A client of a cluster's job server. Its token is in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."""

    def __init__(self, address: str) -> None:
        parts = urlsplit(address)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("--address is the URL of the cluster's dashboard, such as http://127.0.0.1:8265")
        if parts.username or parts.password or parts.query:
            raise UsageError("--address must hold no secret; put the cluster's token in RAY_AUTH_TOKEN")
        self._address = address.rstrip("/")
        # Ray lets these two variables overrule the address that it is given.
        with (
            self._request_errors(),
            environment({"RAY_API_SERVER_ADDRESS": self._address, "RAY_ADDRESS": self._address}),
        ):
            from ray.job_submission import JobSubmissionClient

            self._client = JobSubmissionClient(self._address)
        for name in [name for name in logging.root.manager.loggerDict if name.split(".")[0] == "ray"]:
            logging.getLogger(name).setLevel(logging.ERROR)  # several of them set a level of their own

    def submit(self, arguments: Sequence[str], files: Path) -> str:
        """Start a job and return its id. It gets this package, and runs inside a copy of the folder `files`."""
        with self._request_errors():
            return _UNTIL_AGENT_IS_UP(
                self._client.submit_job,
                submission_id=f"{PREFIX}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}",
                entrypoint=shlex.join(["python", "-u", "-m", "flobject_scale.job", *arguments]),
                runtime_env={"py_modules": [str(_PACKAGE)], "working_dir": str(files), "excludes": ["__pycache__"]},
            )

    def all(self) -> list[SubmittedJob]:
        """Return the jobs that `submit` has started on this cluster, oldest first."""
        with self._request_errors():
            listed = self._client.list_jobs()
            jobs = [_job(details) for details in listed if (details.submission_id or "").startswith(PREFIX)]
        return sorted(jobs, key=lambda job: job.started or 0)

    def get(self, job_id: str) -> SubmittedJob:
        """Return a job, or raise `UsageError` if the cluster does not have it."""
        for job in self.all():
            if job.id == job_id:
                return job
        raise UsageError(f"the cluster has no job {job_id}; `flobject submit --list` lists its jobs")

    def follow(self, job_id: str, write: Callable[[str], None]) -> SubmittedJob:
        """Call `write` with each line of a job's log, from the start, and return the job once it has ended."""

        async def relay() -> None:
            """Pass the log to `write` in whole lines, however it arrives."""
            rest = ""
            async for text in self._client.tail_job_logs(job_id):
                *lines, rest = (rest + text).split("\n")
                for line in lines:
                    write(line)

        self.get(job_id)  # raises if there is no such job
        with self._request_errors(f"job {job_id} goes on, and `flobject submit --follow {job_id}` picks it up"):
            asyncio.run(relay())
        return self._wait_for_end(job_id)

    def stop(self, job_id: str) -> SubmittedJob:
        """Stop a job, and return it once it has ended."""
        self.get(job_id)  # raises if there is no such job
        with self._request_errors():
            self._client.stop_job(job_id)
        return self._wait_for_end(job_id)

    def _wait_for_end(self, job_id: str) -> SubmittedJob:
        """Poll a job until it has an exit code, and return it."""
        while (job := self.get(job_id)).exit_code is None:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return job

    @contextmanager
    def _request_errors(self, advice: str = "check the address, and that its port is forwarded") -> Iterator[None]:
        """Turn a failed request to the job server into a `FlobjectError` with that advice."""
        with environment({"RAY_USAGE_STATS_ENABLED": "0"}):
            from aiohttp import ClientError
            from ray.exceptions import AuthenticationError

            try:
                yield
            except AuthenticationError:
                raise FlobjectError(
                    f"{self._address} needs its token, and none or another was given; set RAY_AUTH_TOKEN to it"
                ) from None
            except (OSError, RuntimeError, ValueError, ClientError) as error:
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise FlobjectError(f"the job server at {self._address} failed ({reason}); {advice}") from None


def _job(details: Any) -> SubmittedJob:
    """Convert Ray's `JobDetails`. A job that failed or was stopped has an exit code of at least 1."""
    status = details.status.value.lower()
    exit_codes = {"succeeded": 0, "stopped": 1, "failed": max(details.driver_exit_code or 1, 1)}
    return SubmittedJob(
        id=details.submission_id,
        status=status,
        exit_code=exit_codes.get(status),
        started=details.start_time / 1000 if details.start_time else details.start_time,
        command=details.entrypoint.partition("flobject_scale.job ")[2],
        message=(details.message or "").partition("\n")[0],
    )
