"""From noise to latents: tasks, schedulers and the sampler."""
