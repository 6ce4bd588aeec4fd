"""The description of an exported pipeline: its manifest, and the shapes that its graphs take."""
