"""How models write reasoning and tool calls: the formats, one parser for all, and grammars that enforce them."""
