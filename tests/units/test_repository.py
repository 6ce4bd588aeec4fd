import itertools
import json
import shutil
from pathlib import Path

import pytest

from sdtriton.model_repository.errors import RepositoryError
from sdtriton.model_repository.repository import open_repository, replacing_pipeline


class PowerCut(BaseException):
    pass


def test_a_cut_at_any_rename_leaves_the_old_pipeline_or_the_new(demo_repository, tmp_path, monkeypatch):
    rename, outcomes = Path.rename, []
    for renames_allowed in itertools.count():
        repository = shutil.copytree(demo_repository, tmp_path / "models")
        allowance = iter(range(renames_allowed))

        def rename_until_cut(path, target, allowance=allowance):
            if next(allowance, None) is None:
                raise PowerCut
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename_until_cut)
            try:
                with replacing_pipeline(repository, "sd") as staging:
                    for model in demo_repository.iterdir():
                        (shutil.copytree(model, staging / model.name) / "new").touch()
                break
            except PowerCut:
                pass
        assert [manifest.name for manifest in open_repository(repository)] == ["sd"]
        outcomes.append(len(list(repository.glob("*/new"))))
        shutil.rmtree(repository)
    assert outcomes == [0] + [11] * 22


def test_someone_elses_model_is_not_replaced(tmp_path):
    (tmp_path / "sd_unet").mkdir()
    with pytest.raises(RepositoryError, match="sd_unet exists"), replacing_pipeline(tmp_path, "sd"):
        pass


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 99}, "upgrade sdtriton"), ({"limits": None}, "ops export"), ({"name": "x"}, "rename it back")],
)
def test_a_manifest_that_cannot_be_used(demo_repository, tmp_path, change, words):
    path = shutil.copytree(demo_repository, tmp_path / "models") / "sd/manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(RepositoryError, match=words):
        open_repository(tmp_path / "models")
