"""The user's own files: prompt lists and photo folders to read, and generated images to save."""
