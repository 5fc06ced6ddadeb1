"""What a failing call raises. Each class is also the built-in exception one would expect."""


class Error(RuntimeError):
    """The base of every error of this library."""


class ArgumentError(Error, ValueError):
    """A shape, value, device or overlap is wrong. Nothing was written."""


class ArgumentTypeError(ArgumentError, TypeError):
    """A dtype is wrong, or the arguments fit no signature. Nothing was written."""


class BadIndexError(ArgumentError, IndexError):
    """An id, position, slot, page or length is out of range."""


class UnsupportedError(Error, NotImplementedError):
    """No implementation in this build takes the call. Nothing was written."""


class OutOfMemoryError(Error):
    """Scratch memory could not be allocated."""


class BackendError(Error):
    """A driver or a library that we call failed."""
