"""A user's hooks: what `before` and `after` are given, and the process that runs them."""
