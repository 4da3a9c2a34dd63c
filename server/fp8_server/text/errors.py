"""What the sender of a request can mend."""


class InputError(ValueError):
    """A prompt, grammar or setting cannot be used."""


class ChatTemplateError(InputError):
    """The chat template is missing or broken, or refuses the messages."""


class ToolError(InputError):
    """The tools, or the choice among them, cannot be used."""


def quoted(text: object) -> str:
    """A user's value, short and escaped, for a message."""
    shown = repr(text)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
