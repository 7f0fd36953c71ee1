"""The `bbda` command: parses options, calls the library and shows the result."""
