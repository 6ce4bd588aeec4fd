"""What exports, builds, tunings, rollbacks and removals do to a repository, with no server."""

import itertools
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from sdtriton.export.output.staging import Staging
from sdtriton.model_repository.errors import RepositoryError
from sdtriton.model_repository.manifest_file import read_manifest, write_manifest
from sdtriton.model_repository.repository import changing_pipeline, find_version, open_repository
from sdtriton.model_repository.rollback import remove_pipeline, roll_back
from sdtriton.model_repository.stored_versions import kept_folder, kept_numbers, kept_versions, mark_in_use
from sdtriton.model_repository.tuning_file import Tuning, read_tuning, store_tuning
from support.commands import error_of, ops
from support.versions import export_like

WEIGHTS = "sd_unet/1/model.onnx/model.onnx.data"


@pytest.fixture
def repository(demo_repository, tmp_path):
    return shutil.copytree(demo_repository, tmp_path / "models")


@pytest.fixture
def export(demo_repository, repository):
    return partial(export_like, demo_repository, repository)


def numbers(repository):
    """The current version, and then the kept ones."""
    return [open_repository(repository)[0].version, *kept_numbers(repository, "sd")]


def test_the_last_two_are_kept_and_share_their_files(repository, export):
    assert export(steps=2) == 2 and export(steps=3) == 3
    assert numbers(repository) == [3, 2]
    assert (repository / WEIGHTS).samefile(kept_folder(repository, "sd", 2) / WEIGHTS)
    assert r"\"version\": 3" in (repository / "sd/config.pbtxt").read_text()
    export(steps=4, versions_kept=3)
    export(steps=5)
    assert numbers(repository) == [5, 4, 3]


def test_a_repeated_export_is_no_new_version_but_another_file_is(repository, export):
    export(steps=2)
    (repository / WEIGHTS).unlink()
    assert export(steps=2) == 2 and numbers(repository) == [2, 1]
    assert export(steps=2, files={"sd_prepare/1/notes.txt": "a"}) == 3
    assert export(steps=2, files={"sd_prepare/1/notes.txt": "b"}) == 4


def test_a_build_keeps_its_number_and_a_tuning_pushes_nothing_out(repository, export):
    export(steps=2)
    with changing_pipeline(repository, "sd", without=(), keeps_number=True) as staging:
        write_manifest(replace(read_manifest(repository, "sd"), engine="torch"), staging)
    assert numbers(repository) == [2, 1] and read_manifest(repository, "sd").engine == "torch"
    for _ in range(2):
        store_tuning(repository, "sd", Tuning("demo", {"steps": 7}, {}, {}))
    assert numbers(repository) == [3, 2, 1]
    assert roll_back(repository, "sd").current.manifest.defaults.steps == 2 and not read_tuning(repository, "sd")


def test_rollbacks_lose_nothing_and_no_number_is_used_twice(repository, export):
    export(steps=2, versions_kept=3)
    export(steps=3)
    assert [roll_back(repository, "sd").current.number for _ in range(2)] == [2, 1]
    with pytest.raises(RepositoryError, match=r"no earlier version .* at version 1, and `--to` can choose 3, 2"):
        roll_back(repository, "sd")
    assert roll_back(repository, "sd", 3).current.manifest.defaults.steps == 3
    assert roll_back(repository, "sd").current.number == 1
    # Those that were rolled back are passed over, and are the first to go.
    assert export(steps=4, versions_kept=2) == 4 and numbers(repository) == [4, 1]
    remove_pipeline(repository, "sd")
    assert export() == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda repository: (repository / "sd/manifest.json").write_text("{"),
        lambda repository: (repository / "sd/manifest.json").unlink(),
        lambda repository: shutil.rmtree(repository / "sd"),
        lambda repository: (repository / WEIGHTS).unlink(),
    ],
)
@pytest.mark.parametrize("cure", ["rollback", "export"])
def test_a_damaged_version_never_costs_the_good_one(repository, export, damage, cure):
    export(steps=2)
    damage(repository)
    if cure == "export":
        assert export(steps=3) == 3
    assert roll_back(repository, "sd").current.number == numbers(repository)[0] == 1


def test_a_damaged_kept_version_is_not_gone_back_to(repository, export):
    export(steps=2)
    (kept_folder(repository, "sd", 1) / WEIGHTS).unlink()
    with pytest.raises(RepositoryError, match=r"sd/1 is damaged"):
        roll_back(repository, "sd")
    assert numbers(repository) == [2, 1]


def test_a_version_in_use_stays_and_is_the_way_back(repository, export):
    with mark_in_use(repository, "sd"):
        for steps in (30, 2, 3, 4):
            export(steps=steps)
        assert find_version(repository, "sd", 1)
        with pytest.raises(RepositoryError, match="can't reach is serving sd"):
            remove_pipeline(repository, "sd")
        assert roll_back(repository, "sd").current.number == 1
        roll_back(repository, "sd", 3)
    export(steps=5)
    assert numbers(repository)[1:] == [3]


def test_a_graph_is_reused_from_a_kept_version(repository, export, tmp_path):
    export(steps=2)
    shutil.rmtree(repository / "sd_unet")
    record = read_manifest(repository, "sd").graphs["unet"]
    assert Staging(tmp_path / "new", repository, "sd").reuse_graph("unet", record.fingerprint) == record
    assert (tmp_path / "new" / WEIGHTS).samefile(kept_folder(repository, "sd", 1) / WEIGHTS)


class PowerCut(BaseException):
    pass


@pytest.mark.parametrize("change", ["export", "rollback"])
def test_a_cut_at_any_rename_loses_no_version(repository, export, demo_repository, tmp_path, monkeypatch, change):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    export(steps=2, versions_kept=3)
    rename, outcomes = Path.rename, set()
    for renames_allowed in itertools.count():
        copy = shutil.copytree(repository, tmp_path / "copy", copy_function=os.link)
        allowance = iter(range(renames_allowed))

        def rename_until_cut(path, target, allowance=allowance):
            if next(allowance, None) is None:
                raise PowerCut
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename_until_cut)
            try:
                if change == "export":
                    export_like(demo_repository, copy, steps=3)
                else:
                    roll_back(copy, "sd")
                break
            except PowerCut:
                pass
        outcomes.add((numbers(copy)[0], *(version.number for version in kept_versions(copy, "sd"))))
        shutil.rmtree(copy)
    assert outcomes == {(2, 1), {"export": (3, 2, 1), "rollback": (1, 2)}[change]}


def test_the_commands_need_no_server(repository, export):
    flags = ("--repository", repository)
    assert "no earlier version" in error_of("deploy", "rollback", *flags)
    export(steps=2)
    export(name="other")
    for name in ("sd", "other"):
        (repository / ".sdtriton/loras" / name).mkdir(parents=True)
    (repository / "theirs").mkdir()
    assert "sd is now version 1 (demo). Version 2 is kept" in ops("deploy", "rollback", *flags).stdout
    assert (repository / ".sdtriton/loras/sd").exists()
    assert "no pipeline named theirs; it has: other, sd" in error_of("deploy", "remove", "--name", "theirs", *flags)
    ops("deploy", "remove", "--name", "sd", *flags)
    assert not list(repository.rglob("sd*")) and (repository / ".sdtriton/loras/other").exists()
    assert [manifest.name for manifest in open_repository(repository)] == ["other"]
