"""Running a pipeline's hooks beside its stages, and keeping for `finish` the inputs that it needs again."""
