"""One file a command. Each imports the library inside its body, to keep --help quick."""
