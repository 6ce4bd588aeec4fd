"""Works out which model a source is, and describes it for the manifest."""
