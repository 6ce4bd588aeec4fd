"""Makes the memory plan: the limits, profiles, engines and precisions with which a pipeline fits its memory.

planning.py is the entry. sizes.py measures the model, budget.py finds how much memory there is, gpu.py and host.py
predict what a setup takes, search.py picks the best setup that fits, and summary.py explains it.
"""
