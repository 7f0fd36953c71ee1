"""The errors that bbda raises on purpose. Each message names the cause and the fix."""


class BbdaError(Exception):
    """A failure that the user can act on; the command line shows it without a traceback."""

    exit_code = 2


class InputError(BbdaError):
    """A bad option, file or folder."""


class SourceError(BbdaError):
    """The black box failed."""

    exit_code = 3
