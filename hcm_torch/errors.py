"""Errors that a user can correct. The commands print these as one line, without a traceback."""

from typing import Any


class HcmError(Exception):
    """The input, the settings or the environment is invalid; the message names the cause."""


class PhotoError(HcmError):
    """One image cannot be read."""


class NoObjectError(HcmError):
    """The training images share no object. `model` is the rejected model, or None if none could be built."""

    def __init__(self, message: str, model: Any = None) -> None:
        super().__init__(message)
        self.model = model
