"""Expected failures. Each message is one line that names the cause and what to do."""


class FlobjectError(Exception):
    """The work could not be done."""

    exit_code = 1


class UsageError(FlobjectError):
    """The call itself is wrong."""

    exit_code = 2


class MissingInputError(UsageError):
    """A file that the call names does not exist."""


class NotFoundError(UsageError):
    """An id means nothing in this store."""


class NoWeightsError(FlobjectError):
    """A model is not on this machine, and cannot be downloaded."""


class BadInputError(FlobjectError):
    """A video or image cannot be decoded, and trying again will not help."""


class ColumnError(FlobjectError):
    """A user's function has failed, or has given what cannot be stored."""


class LostTaskError(FlobjectError):
    """Every worker that tried one task has died."""

    task: object = None


class StorageError(FlobjectError):
    """A disk or an object store failed. No input is to blame."""


class UnavailableError(StorageError):
    """One file is forbidden or archived, while the storage around it works."""


class MissingError(UnavailableError):
    """One file does not exist."""


# What one input of many can raise, without stopping the others.
INPUT_ERRORS = (BadInputError, MissingInputError, NotFoundError, UnavailableError)


class DamagedStoreError(FlobjectError):
    """A file of the store is not what the log says it is."""

    def __init__(self, message: str, problem: str = "damaged") -> None:
        super().__init__(message)
        self.problem = problem


class StoreBusyError(FlobjectError):
    """Another writer has the store."""
