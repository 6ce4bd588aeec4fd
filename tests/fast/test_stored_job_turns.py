from collections import Counter

import pytest

from sdtriton.gateway.jobs.turns import Turns
from sdtriton.gateway.store.keys import ApiKey


def test_keys_share_the_stored_jobs_time_by_weight_whatever_their_jobs_lengths_and_whenever_they_came():
    early, late = ApiKey("early", "early"), ApiKey("late", "late", weight=3)
    turns, seconds, used = Turns(), {"early": 5, "late": 1}, Counter()
    for number in range(1100):
        key = turns.choose([early] if number < 100 else [early, late])
        turns.end(key, turns.start(key), seconds[key.id])
        used[key.id] += seconds[key.id] * (number >= 100)
    assert used["late"] / used["early"] == pytest.approx(3, rel=0.05)
