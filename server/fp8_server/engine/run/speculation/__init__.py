"""Several tokens a step. A draft is accepted if it equals the target's own draw, so the text stays what it was."""
