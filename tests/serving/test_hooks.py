"""Hooks, stored defaults and big photos, on real Triton."""

import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from sdtriton.client import Client, InvalidRequestError, Reason, ServerError, UnavailableError
from sdtriton.model_repository.tuning_file import Tuning, store_tuning
from support import scripted_hooks
from support.commands import is_gone, ops, serving
from support.load import wait_until
from support.pictures import TOLERANCE, difference, file_of, make_photo
from support.stock import infer
from support.streams import grpc_events

pytestmark = pytest.mark.xdist_group("hooks")

STORED = {"prompt": "a red circle on a blue background", "negative_prompt": "a green square", "strength": 0.5}
PHOTO = make_photo(64, 64)
QUICK = {"steps": 2, "seed": 1}
TIMEOUT, PROCESSES, MAX_WAIT = 4, 3, 20
HOOKS = ["before", "after"]


@pytest.fixture(scope="module")
def repository(demo_repository, tmp_path_factory):
    folder = shutil.copytree(demo_repository, tmp_path_factory.mktemp("hooks") / "models")
    flags = [word for name, value in STORED.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--hooks", scripted_hooks.__file__, "--hook-timeout", TIMEOUT, "--hook-processes", PROCESSES]
    progress = ops("export", "--model", "demo", "--target", "cpu", "--repository", folder, *flags).stderr
    assert progress.count("up to date") == 5
    return folder


@pytest.fixture(scope="module")
def hooked(repository):
    with serving(repository, "--max-wait", MAX_WAIT, stderr=subprocess.PIPE) as server:
        server.log = []
        reader = threading.Thread(target=server.log.extend, args=[server.process.stderr], daemon=True)
        reader.start()
        yield server


@pytest.fixture(scope="module")
def caller(hooked):
    with Client(hooked.url("grpc"), retries=0) as client:
        yield client
        assert client.load()["restarts"] == 0


@pytest.fixture
def gate(tmp_path):
    """A hook that runs `gate.code` waits until the gate is opened."""

    class Gate:
        code = f"wait_for({str(tmp_path / 'open')!r})"
        open = (tmp_path / "open").touch

        def wait_for_hooks(self, count=1):
            wait_until(lambda: len(list(tmp_path.glob("open.*"))) >= count)
            return [psutil.Process(int(path.name.split(".")[1])) for path in tmp_path.glob("open.*")]

    yield Gate()
    Gate.open()


def test_a_photo_alone_is_enough_for_every_client(hooked, caller, oracle, tmp_path):
    expected = oracle.draw(**STORED, init_image=PHOTO, steps=6, seed=1)
    assert difference(caller.generate(init_image=PHOTO, steps=6, seed=1).image, expected) <= TOLERANCE
    [(_, info)] = infer(hooked, "grpc", init_image=[file_of(PHOTO)])
    assert STORED.items() <= info.items()
    with grpc_events(hooked, init_image=file_of(PHOTO), steps=2) as events:
        assert STORED["prompt"] in list(events)[-1]["info"]

    PHOTO.save(tmp_path / "in.png")
    extra = '{"before": "request.output_format = \'jpeg\'"}'
    ops("query", "--image", "in.png", "--extra", extra, "-o", "out.png", "--url", hooked.url("grpc"), cwd=tmp_path)
    with Image.open(tmp_path / "out.png") as saved:
        assert saved.format == "PNG" and STORED["prompt"] in saved.text["parameters"]
    description = caller.status()["pipelines"]["sd"]
    assert (description["required_inputs"], description["hooks"]) == ([], HOOKS)


def test_both_hooks_shape_the_picture(caller, oracle):
    extra = {
        "before": "request.prompt = request.prompt.replace('red', 'white'); request.negative_prompt = ''\n"
        "request.init_image = ImageOps.flip(request.init_image); request.steps = 6; request.extra['note'] = 7",
        "after": "both = Image.new('RGB', (128, 64)); both.paste(request.init_image)\n"
        "both.paste(result.image, (64, 0)); result.image = both; result.info['note'] = request.extra['note']",
    }
    result = caller.generate(init_image=PHOTO, seed=1, extra=extra)
    flipped = ImageOps.flip(PHOTO)
    expected = oracle.draw("a white circle on a blue background", init_image=flipped, strength=0.5, steps=6, seed=1)
    assert difference(result.image.crop((0, 0, 64, 64)), flipped) == 0
    assert difference(result.image.crop((64, 0, 128, 64)), expected) <= TOLERANCE
    assert {"width": 128, "height": 64, "drawn_size": [64, 64], "note": 7, "steps": 6}.items() <= result.info.items()


def test_what_before_leaves_is_what_is_checked_and_admitted(caller):
    with pytest.raises(InvalidRequestError, match="at most 16,384 pixels"):
        caller.generate(extra={"before": "request.width = request.height = 200"})
    assert caller.generate(width=200, height=200, extra={"before": "request.width = request.height = 16"}, **QUICK)
    heavy = (
        "request.steps = 500; request.scheduler = 'heun'; request.width = request.height = 128; request.deadline = 1"
    )
    with pytest.raises(UnavailableError, match="this request takes about"):
        caller.generate(extra={"before": heavy}, job_id="heavy", **QUICK)
    assert caller.progress("heavy")["state"] == "unknown"


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_fails_tells_the_caller_little_and_the_log_all(hooked, caller, hook):
    with pytest.raises(InvalidRequestError, match=r"^row 0: no such style: é$"):
        caller.generate(extra={hook: "raise InvalidRequestError('no such style: é')"}, **QUICK)
    for code, message in [
        (f"open('/secret/{hook}')", "failed with FileNotFoundError; the server's log has the details"),
        ("sys.exit(3)", "failed with SystemExit; the server's log has the details"),
        ("request.stpes", r"failed: request has no attribute stpes; did you mean steps\?"),
        ("os._exit(3)", r"crashed \(exit status 3\)"),
    ]:
        with pytest.raises(ServerError, match=f"^the pipeline's {hook} hook {message}$"):
            caller.generate(extra={hook: code}, job_id="failing", **QUICK)
        assert caller.progress("failing")["state"] == "failed"
    assert caller.generate(**QUICK)
    wait_until(lambda: any("Traceback" in line and f"/secret/{hook}" in line for line in hooked.log), 10)


def test_hooks_that_hang_are_killed_while_other_requests_go_on(hooked, caller, gate):
    # The last part never lets go of the GIL.
    code = f"child = subprocess.Popen(['sleep', '600']); {gate.code}; 9**9**9**9"
    with ThreadPoolExecutor() as pool:
        hung = [pool.submit(caller.generate, extra={hook: code}, **QUICK) for hook in HOOKS]
        processes = gate.wait_for_hooks(2)
        processes += [child for process in processes for child in process.children()]
        gate.open()
        assert caller.load()["queued"] == 0 and caller.generate(**QUICK)
        for hook, call in zip(HOOKS, hung, strict=True):
            with pytest.raises(ServerError, match=f"{hook} hook took longer than its limit of {TIMEOUT} s"):
                call.result()
    assert len(processes) == 4 and wait_until(lambda: all(map(is_gone, processes)), 10)


@pytest.mark.parametrize(("hook", "state"), [("before", "queued"), ("after", "finishing")])
def test_a_request_in_a_hook_can_be_cancelled_or_expire(caller, gate, hook, state):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(caller.generate, extra={hook: gate.code}, job_id="mine", **QUICK)
        gate.wait_for_hooks()
        assert caller.progress("mine")["state"] == state and caller.cancel("mine")
        assert call.exception().reason is Reason.CANCELLED
    with pytest.raises(UnavailableError, match="deadline passed"):
        caller.generate(extra={hook: gate.code}, job_id="mine", deadline=1.5, **QUICK)
    assert caller.progress("mine")["state"] == "expired"


def test_a_flood_for_a_slow_hook_is_rejected_as_overload(caller):
    def outcome(_):
        try:
            return caller.generate(extra={"before": "time.sleep(1)"}, init_image=PHOTO, strength=0) and "done"
        except UnavailableError as error:
            assert error.retry_after
            return error.reason

    with ThreadPoolExecutor(60) as pool:
        # From these, it learns that the hook is slow.
        assert set(pool.map(outcome, range(9))) == {"done"}
        outcomes = list(pool.map(outcome, range(60)))
    assert set(outcomes) == {"done", Reason.OVERLOADED} and outcomes.count("done") < 30


def test_a_big_photo_comes_back_whole_and_leaves_no_file(hooked, caller):
    photo, mask = make_photo(2400, 1800), Image.new("L", (2400, 1800))
    mask.paste(255, (1500, 200, 1900, 500))
    result = caller.generate(init_image=photo, mask_image=mask, **QUICK)
    changed = (np.asarray(result.image) != np.asarray(photo)).any(axis=2)
    assert Image.fromarray(changed).getbbox() == mask.getbbox()
    expected = {"width": 2400, "height": 1800, "region": [1400, 100, 2000, 600], "drawn_size": [105, 87]}
    assert expected.items() <= result.info.items()

    kept = Path(hooked.triton().cwd(), "inputs")
    with ThreadPoolExecutor() as pool:
        pool.submit(caller.generate, init_image=photo, restore_size=1, steps=500, strength=1, job_id="big")
        wait_until(lambda: list(kept.iterdir()))
        assert caller.cancel("big")
    wait_until(lambda: not list(kept.iterdir()), 10)


def test_a_reload_waits_for_a_request_in_a_hook_and_ends_the_old_processes(hooked, repository, caller):
    def loop():
        while not reloaded.is_set():
            assert caller.generate(extra=dict.fromkeys(HOOKS, "time.sleep(1.5)"), **QUICK)

    old, reloaded = (
        [each for part in ("prepare", "finish") for each in hooked.stub_of(f"sd_{part}").children()],
        threading.Event(),
    )
    store_tuning(repository, "sd", Tuning("demo", {"steps": 7}, {}, {}))
    with ThreadPoolExecutor() as pool:
        calls = pool.submit(loop)
        try:
            ops("deploy", "reload", "--repository", repository)
        finally:
            reloaded.set()
        calls.result()
    assert old and wait_until(lambda: all(map(is_gone, old)), 10)
