"""The scheduling rules: which requests are admitted, in what order they run, and which of them share a batch.

They are plain code that is given the time and the queue, and imports neither Triton nor torch, so they are tested on a
simulated clock. Throughout, "work" is measured in seconds: the time that something takes with the device to itself.
"""
