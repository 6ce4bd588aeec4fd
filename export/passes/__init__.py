"""Changes to a graph after it has been traced. They leave its weights on disk."""
