"""The `ops` command. Private: the command line is the interface."""
