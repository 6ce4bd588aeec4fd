from dataclasses import dataclass

from sdtriton.runtime.scheduling.batching import BatchingPolicy, Concurrency, PendingCall
from sdtriton.runtime.scheduling.cost_model import CostModel
from sdtriton.runtime.scheduling.queued_request import QueuedRequest

ONE_CALL_AT_A_TIME = Concurrency()
BATCHES_PAY = CostModel([0.08, 0.01, 0, 0])
BATCHES_DO_NOT_PAY = CostModel([0.002, 0.049, 0, 0])


@dataclass(eq=False)
class Job:
    batch_key: str = "a"
    steps_left: int = 10
    capacity: int = 4
    priority: int = 5
    latency_budget: float = 60
    deadline: float | None = None
    area: int = 100
    request_id: int = 0
    other_work: float = 0
    # The graph that it needs before or after its steps, if that is where it is.
    needs: str | None = None

    def __post_init__(self):
        self.pending_call = self.pending_step = PendingCall("unet", 2, self.area, self.batch_key, self.capacity)
        if self.needs:
            self.pending_call = PendingCall(
                self.needs, 1, self.area, self.needs, 8 if self.needs == "text_encoder" else 1
            )
        if self.needs == "vae_decoder":
            self.pending_step = None


def line_up(jobs, cost=BATCHES_PAY, concurrency=ONE_CALL_AT_A_TIME):
    policy, queue = BatchingPolicy({"unet": cost}, concurrency), []
    for number, job in enumerate(jobs):
        job.request_id, work = number, 0.1 * job.steps_left
        queue.append(QueuedRequest(number, number, job.priority, 0, job.latency_budget, job.deadline, work, work))
        policy.add(job)
    return policy, queue


def step(policy, queue, now=0):
    batch = policy.take_batch(queue, now)
    if batch:
        policy.end_call(batch)
    return batch


def test_the_first_job_runs_with_those_of_its_size_up_to_the_capacity():
    first, odd, *others = jobs = [Job(capacity=3), Job("b"), Job(), Job(), Job()]
    policy, queue = line_up(jobs)
    assert step(policy, queue) == step(policy, queue) == [first, *others[:2]]
    policy.remove(first)
    # At once, though its request has yet to leave the queue.
    assert step(policy, queue) == [odd]


def test_where_batches_do_not_pay_jobs_go_one_by_one_but_for_a_rare_trial():
    policy, queue = line_up([Job() for _ in range(4)], BATCHES_DO_NOT_PAY)
    sizes = [len(step(policy, queue)) for _ in range(100)]
    assert sizes.count(1) == 96 and max(sizes) == 2


def test_a_batch_grows_only_as_far_as_it_pays():
    cost = CostModel([0.08, 0.01, 0, 0], by_batch_size={"6": 0.7})
    policy, queue = line_up([Job() for _ in range(4)], cost)
    sizes = [len(step(policy, queue)) for _ in range(25)]
    # The trial takes the third, and the fourth pays from there.
    assert sizes == [2] * 24 + [4]


def test_no_job_is_taken_from_behind_one_that_it_would_make_late():
    for latency_budget, size in ((60, 2), (2.3, 1)):
        assert len(step(*line_up([Job(), Job("rare", latency_budget=latency_budget), Job()]))) == size


def test_a_job_that_overtook_is_not_slowed_by_those_that_it_passed():
    for leader in (Job(steps_left=4), Job(steps_left=50, priority=1)):
        assert step(*line_up([leader, Job(steps_left=50)])) == [leader]


def test_a_job_that_has_left_the_queue_or_passed_its_deadline_gets_no_step():
    cancelled, late, live = jobs = [Job(), Job(deadline=5), Job()]
    policy, queue = line_up(jobs)
    assert step(policy, queue, now=4) == [cancelled, late, live]
    assert step(policy, queue[1:], now=6) == [live]


def test_it_waits_while_another_pipeline_leads_the_queue():
    policy, queue = line_up([Job()])
    foreign = queue[0]._replace(id=99)
    assert not step(policy, [foreign, *queue]) and step(policy, [*queue, foreign])


def test_devices_share_the_jobs_and_none_runs_twice_at_once():
    jobs = [Job() for _ in range(3)]
    policy, queue = line_up(jobs, concurrency=Concurrency(2, 2))
    assert [policy.take_batch(queue, 0) for _ in range(3)] == [jobs[:2], jobs[2:], []]
    policy.end_call(jobs[2:])
    assert policy.take_batch(queue, 0) == jobs[2:]


def test_on_a_cpu_only_small_calls_overlap():
    for areas, overlap in (((100, 100), True), ((100, 500), False), ((500, 100), False)):
        policy, queue = line_up(
            [Job(key, area=area) for key, area in zip("ab", areas, strict=True)], concurrency=Concurrency(1, 2, 200)
        )
        assert policy.take_batch(queue, 0) and bool(policy.take_batch(queue, 0)) == overlap


def test_after_running_out_of_memory_batches_are_halved_for_a_while():
    policy, queue = line_up([Job(latency_budget=9999) for _ in range(4)])
    for size in (4, 2, 1, 1):
        batch = policy.take_batch(queue, 0)
        assert len(batch) == size
        policy.reduce_batch_size(batch, 0)
        policy.end_call(batch)
    assert len(step(policy, queue, now=601)) == 4


def test_a_picture_is_encoded_when_it_is_picked_for_a_step_and_no_sooner():
    leader, other_size, joiner = jobs = [Job(), Job("b", needs="vae_encoder"), Job(needs="vae_encoder")]
    assert step(*line_up(jobs)) == [joiner]
    assert step(*line_up([leader, other_size])) == [leader]
    assert step(*line_up(jobs, BATCHES_DO_NOT_PAY)) == [leader]


def test_the_vaes_time_counts_against_joining():
    for other_work, size in ((1, 2), (60, 1)):
        assert len(step(*line_up([Job(), Job(other_work=other_work)]))) == size


def test_waiting_prompts_are_encoded_together_whatever_their_pictures_size():
    jobs = [Job(key, needs="text_encoder") for key in "abcdefghij"]
    assert step(*line_up(jobs)) == jobs[:8]


def test_a_picture_that_has_made_its_last_step_is_decoded_at_once():
    leader, ended = jobs = [Job(), Job(needs="vae_decoder")]
    policy, queue = line_up(jobs)
    assert step(policy, queue) == [ended]
    policy.remove(ended)
    assert step(policy, queue) == [leader]
