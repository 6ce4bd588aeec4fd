"""`make bench-peers`: TorchServe, BentoML and sdtriton under the same traffic."""
