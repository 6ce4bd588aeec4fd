from dataclasses import dataclass

from sdtriton.runtime.policy import Policy


@dataclass(eq=False)
class Job:
    batch_key: str
    capacity: int = 4


def policy_with(jobs, devices=1):
    policy = Policy(lambda job: job.capacity, devices)
    for job in jobs:
        policy.add(job)
    return policy


def step(policy, leaving=None):
    batch = policy.take_batch()
    for job in batch:
        policy.end_step(job, leaves=job is leaving)
    return batch


def test_the_oldest_jobs_run_and_the_next_takes_a_freed_place():
    jobs = [Job("a", 2) for _ in range(3)]
    policy = policy_with(jobs)
    assert step(policy) == step(policy, leaving=jobs[0]) == jobs[:2]
    assert step(policy) == jobs[1:]


def test_sizes_take_turns():
    first, odd, second = Job("a"), Job("b"), Job("a")
    policy = policy_with([first, odd, second])
    assert [step(policy) for _ in range(4)] == [[first, second], [odd]] * 2


def test_devices_share_the_jobs_and_none_runs_twice_at_once():
    jobs = [Job("a") for _ in range(3)]
    policy = policy_with(jobs, devices=2)
    assert [policy.take_batch() for _ in range(3)] == [jobs[:2], jobs[2:], []]
    policy.end_step(jobs[2], leaves=False)
    assert policy.take_batch() == jobs[2:]
