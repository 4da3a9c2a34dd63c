"""From messages to a prompt: the chat template, what it accepts, and keeping users' text from becoming markers."""
