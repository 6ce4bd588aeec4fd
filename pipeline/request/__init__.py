"""From a request's inputs to a job: checks, defaults and sizes."""
