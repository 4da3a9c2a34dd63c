"""A signal that is handled at a bad moment, as can happen during any import."""

import signal
import weakref


def wrapped(number):
    """As pydantic's core does with whatever a call back into Python raises."""
    try:
        signal.raise_signal(number)
    except BaseException as error:
        raise RuntimeError("Error building a validator") from error


def dropped(number):
    """Python drops what a finalizer raises, and each import runs one."""
    weakref.finalize(set(), signal.raise_signal, number)
