"""The state that a server's processes share: the request queue, the server's status, cost estimates and counters."""
