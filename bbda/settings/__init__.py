"""Every option, with its default and its help text. Nothing here imports torch."""
