"""Failures that users are meant to read. Each message names the cause and the fix."""


class TuneloftError(Exception):
    """Something went wrong that is not the input's fault. The command line exits with 1."""


class InputError(TuneloftError):
    """A file, a setting or a name has to change. The command line exits with 2."""


class NotFoundError(InputError):
    """No run, dataset or export has that id."""


class ConflictError(InputError):
    """The request is fine, but not in the state that things are in now."""


class DeviceBusyError(TuneloftError):
    """Another job has the device, and the caller cannot wait in the queue for it."""

    # In seconds: when it is worth asking again.
    retry_after = 30
