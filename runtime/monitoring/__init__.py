"""Where the time went: what the stages count, and the reports that are made of it."""
