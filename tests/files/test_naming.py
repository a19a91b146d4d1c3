import os

import pytest

from flobject_scale.files.naming import matching_names
from flobject_scale.files.storage import storage_for
from flobject_scale.settings import Access


def matches(pattern, names):
    return matching_names([str(pattern)], lambda prefix: (name for name in names if name.startswith(prefix)), "source")


@pytest.mark.parametrize("error", [FileNotFoundError, PermissionError])
@pytest.mark.parametrize("target", ["elsewhere", "nowhere"])
def test_a_link_that_vanishes_or_is_forbidden_is_passed_over(tmp_path, monkeypatch, error, target):
    def readlink(path, real=os.readlink):
        if os.path.basename(path) == "link":
            raise error
        return real(path)

    (tmp_path / "elsewhere").mkdir()
    (films := tmp_path / "films").mkdir()
    (films / "a.mp4").touch()
    (films / "link").symlink_to(tmp_path / target)
    monkeypatch.setattr(os, "readlink", readlink)
    names = {f"{films}/a.mp4"}
    assert matches(films / "**/*.mp4", names) == names
    assert {file.uri for file in storage_for("/", Access()).glob(str(films), "**/*.mp4")} == names


def test_a_glob_from_the_root_lists_only_the_folders_that_it_can_match(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        assert tmp_path.is_relative_to(path) or not os.path.exists(path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    name = f"{tmp_path}/a.mp4"
    assert matches(f"/[{name[1]}]{name[2:]}", [name]) == {name}


@pytest.mark.parametrize("is_mounted", [True, False])
def test_a_glob_matches_through_a_linked_folder(tmp_path, is_mounted):
    if is_mounted:
        (tmp_path / "disk").mkdir()
    (tmp_path / "films").mkdir()
    (tmp_path / "films/2020").symlink_to(tmp_path / "disk")
    names = [f"{tmp_path}/disk/a.mp4", f"{tmp_path}/disk/b.mp4"]
    assert matches(tmp_path / "films/20*/a.mp4", names) == {names[0]}
