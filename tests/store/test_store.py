"""The store's rules, on both of its backends."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from sdtriton.gateway.store import files, job_queue, schema, webui_options
from sdtriton.gateway.store.errors import AlreadyExistsError, StoreError, StoreFullError
from sdtriton.gateway.store.job_record import NewJob
from sdtriton.gateway.store.jobs import JobLimits
from sdtriton.gateway.store.store import Store
from sdtriton.gateway.store.usage import Amount, today

pytestmark = pytest.mark.xdist_group("store")


def add(store, job_id="job", owner="a", is_shared=False, **changes):
    job = NewJob(owner, job_id, str(uuid.uuid4()), "sd", 5, 1, {"prompt": "é \0 \ud800"}, {}, 1000)
    return store.jobs.add(replace(job, **changes), is_shared)


def claim(store, owner="a"):
    wanted = store.queue.next_by_owner(["sd"]).get(owner)
    return wanted and store.queue.claim(wanted)


def sweep(store):
    while store.jobs.expire() or store.files.delete_expired():
        pass


def test_a_jobs_life(location):
    photo, picture = files.new_photo_name(), files.new_picture_name("png")
    with Store(location) as store:
        add(store, photos={photo: b"photo"})
    with Store(location) as store:
        job = claim(store)
        assert job.request == {"prompt": "é \0 \ud800"} and store.files.storage.read(photo) == b"photo"
        assert claim(store) is None
        assert store.queue.finish(job, "alice", "done", {"seed": 2**63 - 1}, {picture: b"picture"})
        # As after an answer from the database that was lost.
        assert not store.queue.finish(job, "alice", "done", {}, {picture: b"another"})
        sweep(store)
        ended = store.jobs.find("a", "job")
        assert (ended.state, ended.request, ended.result) == ("done", None, {"seed": 2**63 - 1})
        assert store.files.storage.read(photo) is None and store.files.storage.read(picture) == b"picture"
        assert list(store.usage.between(today(), today()).values()) == [Amount(pictures=1)]
        assert store.jobs.find("b", "job") is None and store.jobs.find("a", "\0") is None
        store.jobs.delete(ended)
        sweep(store)
        assert store.jobs.find("a", "job") is None and store.files.storage.read(picture) is None


def test_ids_and_idempotency_keys_are_each_owners_own(location):
    with Store(location) as store:
        for owner in "ab":
            add(store, owner=owner, idempotency_key="once")
        for repeat in ({"job_id": "job"}, {"job_id": "other", "idempotency_key": "once"}):
            with pytest.raises(AlreadyExistsError):
                add(store, **repeat)
        assert store.jobs.find_by_idempotency_key("b", "once").owner == "b"


def test_jobs_are_taken_by_priority_and_age_and_wait_for_their_pipeline(location):
    with Store(location) as store:
        for job_id, priority, pipeline in (
            ("first", 5, "sd"),
            ("waits", 1, "xl"),
            ("last", 5, "sd"),
            ("urgent", 2, "sd"),
        ):
            add(store, job_id, priority=priority, pipeline=pipeline)
        assert store.jobs.count_ahead(store.jobs.find("a", "last")) == 2
        store.queue.release(claim(store))
        assert [job and job.job_id for job in (claim(store) for _ in range(4))] == ["urgent", "first", "last", None]


def test_gateways_that_start_and_claim_together_run_each_job_once(location):
    def take_all(_):
        with Store(location) as store:
            taken = []
            for number in range(10):
                add(store, str(uuid.uuid4()), owner=f"key {number % 2}")
            while owners := store.queue.next_by_owner(["sd"]):
                if job := store.queue.claim(min(owners.values())):
                    assert store.queue.finish(job, "alice", "done", {}, {})
                    taken.append(job.job_id)
            return taken

    Store(location).__exit__()
    with ThreadPoolExecutor(4) as pool:
        taken = [job_id for each in pool.map(take_all, range(4)) for job_id in each]
    assert len(taken) == len(set(taken)) == 40


def test_a_lapsed_lease_gives_no_result_and_the_third_fails_the_job(location, monkeypatch):
    monkeypatch.setattr(job_queue, "LEASE_SECONDS", -1)
    with Store(location) as store:
        add(store)
        add(store, "innocent")
        for tries in (1, 2):
            lost = claim(store)
            assert [(job.job_id, job.interruptions) for job in store.queue.recover()] == [("job", tries)]
            assert not store.queue.renew([lost.lease]) and not store.queue.finish(lost, "alice", "done", {}, {})
        # Its last try comes last, and with no other job running.
        innocent = claim(store)
        assert innocent.job_id == "innocent" and claim(store) is None
        store.queue.finish(innocent, "alice", "done", {}, {})
        add(store, "later")
        assert claim(store).job_id == "job" and claim(store) is None
        assert [job.state for job in store.queue.recover()] == ["failed"]


def test_a_cancel_ends_a_running_job_and_makes_its_webhook_due(location):
    with Store(location) as store:
        key = store.keys.add("alice", "secret", webhook_url="http://127.0.0.1:1", webhook_secret="whsec_AAAA")
        add(store, owner=key.id)
        job = claim(store, key.id)
        assert store.jobs.cancel(job).state == "cancelled" and store.jobs.cancel(job) is None
        assert not store.queue.renew([job.lease]) and not store.queue.finish(job, "alice", "done", {}, {})
        assert store.deliveries.owners_with_due() == [key.id]
        assert json.loads(store.deliveries.claim(key.id, 60).payload)["type"] == "job.cancelled"
        assert store.deliveries.claim(key.id, 60) is None


def test_jobs_expire_and_give_their_room_back(location, monkeypatch):
    with Store(location, JobLimits(keep_seconds=100, max_bytes=1_000_000)) as store:
        add(store, "hurried", deadline=10)
        add(store, "large", expected_picture_bytes=900_000)
        with pytest.raises(StoreFullError, match="is full, at"):
            add(store, "too much", owner="b", expected_picture_bytes=100_000)
        now = time.time()
        for seconds, states in (
            (11, ["queued", "expired"]),
            (101, ["expired", "expired"]),
            (112, ["expired"]),
            (202, []),
        ):
            monkeypatch.setattr(time, "time", lambda later=now + seconds: later)
            sweep(store)
            assert [job.state for job in store.jobs.page("a", (), None, 10)] == states
        add(store, expected_picture_bytes=998_000)


def test_one_key_cannot_fill_a_store_that_others_share(location):
    with Store(location, JobLimits(max_bytes=1_000_000)) as store:
        add(store, is_shared=True, expected_picture_bytes=450_000)
        with pytest.raises(StoreFullError, match="key's part"):
            add(store, "more", is_shared=True, expected_picture_bytes=100_000)
        add(store, owner="b", is_shared=True, expected_picture_bytes=200_000)


def test_links_end_with_their_room_or_their_time_and_a_crash_leaves_no_file(location, monkeypatch):
    monkeypatch.setitem(files.MAX_LINKED_BYTES, "unrequested link", 7)
    names = [files.new_picture_name("png") for _ in range(5)]
    with Store(location) as store:
        for name, was_requested in zip(names, (True, False, False, False), strict=False):
            store.files.add_links({name: b"one"}, was_requested)
        store.files.add_for_job({names[4]: b"one"})
        store.files.expire_excess_links()
        sweep(store)
        assert [bool(store.files.read_link(name.partition("/")[2])) for name in names] == [
            True,
            False,
            True,
            True,
            True,
        ]
        assert store.files.read_link("../store.db") is None
        monkeypatch.setattr(time, "time", lambda later=time.time() + 3601: later)  # noqa: B008
        sweep(store)
        assert not any(map(store.files.storage.read, names))


def test_the_migrations_give_the_schema_and_a_later_format_is_refused(location):
    with Store(location) as store, store.database.writing() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        connection.execute(text("UPDATE alembic_version SET version_num = '99'"))
    with pytest.raises(StoreError, match=r"format 99.*upgrade sdtriton"):
        Store(location)


def test_a_gateway_with_other_storage_than_its_databases_does_not_start(shared_location):
    with Store(shared_location):
        pass
    assert not shared_location.folder.exists()
    for storage_url in (None, shared_location.storage_url + "-other"):
        with pytest.raises(StoreError, match="the same --storage"):
            Store(replace(shared_location, storage_url=storage_url))


def test_a_restart_of_the_database_loses_nothing_and_its_error_shows_no_password(shared_location, postgres):
    location = replace(shared_location, database_url=shared_location.database_url.replace("@", ":hunter2@"))
    with Store(location) as store:
        add(store)
        postgres.crash()
        with pytest.raises(StoreError) as raised:
            add(store, "during")
        postgres.start()
        assert claim(store).job_id == "job" and "hunter2" not in str(raised.value)


def test_one_keys_webui_callers_cant_crowd_out_anothers(location, monkeypatch):
    monkeypatch.setattr(webui_options, "MAX_CALLERS_PER_KEY", 2)
    with Store(location) as store:
        table = store.webui_options
        for number, (owner, caller) in enumerate([("quiet", "a"), *(("busy", each) for each in "abac")]):
            table.put(owner, caller, {"number": number})
        assert table.get("quiet", "a") == {"number": 0}
        assert [table.get("busy", caller) for caller in "abc"] == [{"number": 3}, {}, {"number": 4}]
