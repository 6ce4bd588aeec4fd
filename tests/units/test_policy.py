from dataclasses import dataclass

from sdtriton.runtime.policy import Policy


@dataclass(eq=False)
class Job:
    batch_key: str
    area: int = 1


def policy_with(jobs, max_batch=4, max_call_area=100):
    policy = Policy(max_batch, max_call_area)
    for job in jobs:
        policy.add(job)
    return policy


def test_the_oldest_jobs_run_and_the_next_takes_a_freed_place():
    jobs = [Job("a") for _ in range(3)]
    policy = policy_with(jobs, max_batch=2)
    assert policy.next_batch() == policy.next_batch() == jobs[:2]
    policy.remove(jobs[0])
    assert policy.next_batch() == jobs[1:]


def test_sizes_take_turns():
    first, odd, second = Job("a"), Job("b"), Job("a")
    policy = policy_with([first, odd, second])
    assert [policy.next_batch() for _ in range(4)] == [[first, second], [odd]] * 2


def test_large_pictures_make_smaller_batches_but_always_run():
    policy = policy_with([Job("a", 40) for _ in range(4)] + [Job("b", 500)])
    assert [len(policy.next_batch()) for _ in range(2)] == [2, 1]
