"""Who is admitted, and who runs next. Nothing here imports Triton or torch, and the rules are given the time."""
