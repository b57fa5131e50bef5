"""Exceptions, one for each gw_status, and warnings."""


class Error(Exception):
    """The base of everything that Godwit raises."""


class InvalidError(Error, ValueError):
    """The request is wrong: change the call."""


class UnsupportedError(Error):
    """The request is sound, but this build or device cannot serve it."""


class FileError(Error):
    """A file is missing, unreadable, unwritable or malformed."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the device ran out of memory."""


class DeviceError(Error):
    """The GPU or its driver failed."""


class CancelledError(Error):
    """The call was asked to stop."""


class NetworkError(Error):
    """A download failed."""


class GodwitWarning(UserWarning):
    """The base of Godwit's warnings."""


class TruncationWarning(GodwitWarning):
    """Texts were longer than the model takes, and were cut."""


BY_STATUS: dict[int, type[Error]] = {
    1: InvalidError,
    2: UnsupportedError,
    3: FileError,
    4: OutOfMemoryError,
    5: DeviceError,
    6: CancelledError,
    7: NetworkError,
}
