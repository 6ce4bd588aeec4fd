"""The `ops` command. Each file declares a command's flags, checks them, calls a library and prints the result.

These modules are private: the command line is the interface.
"""
