"""The one exception that users catch, and the one warning."""


class Error(Exception):
    """A problem that the user can fix. The message names the cause."""


class TuningWarning(UserWarning):
    """A tuning record was not used. The kernel has its default schedule, and is right."""
