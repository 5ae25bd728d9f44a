import json
import os
import time

import pytest

from pipeline import PipelineError
from pipeline.core.cache import Cache, manifest
from pipeline.core.cache.upkeep import in_use


def add(root, stage, key, days=0):
    folder = Cache(root).entry(stage, key, lambda new: (new / "file").write_bytes(bytes(10**6)))
    os.utime(folder / "manifest.json", (time.time() - days * 86_400,) * 2)
    return folder


@pytest.fixture
def entries(tmp_path):
    return [add(tmp_path / "cache", stage, days, days) for stage, days in STAGES]


STAGES = [("export", 1), ("export", 10), ("samples", 40)]


def test_list(cli, entries):
    code, out, _ = cli("cache", "list")
    assert code == 0
    assert [line.split()[:3] for line in out.splitlines()[1:3]] == [
        ["export", "2", "2.0"],
        ["samples", "1", "1.0"],
    ]
    assert out.endswith("holds 3 entries, 3.0 MB.\n")


@pytest.mark.parametrize(
    ("flags", "left"),
    [([], 0), (["--older-than", 30], 2), (["--max-size", "1.5 mb"], 1), (["--max-size", "1GB"], 3)],
)
def test_prune_keeps_the_most_recently_used(cli, entries, flags, left):
    assert cli("cache", "prune", *flags)[0] == 0
    assert [entry for entry in entries if entry.exists()] == entries[:left]


@pytest.mark.parametrize("flags", [["--max-size", "5"], ["--max-size", "1,5GB"], ["--cache", "no"]])
def test_a_doubtful_request_removes_nothing(cli, entries, flags):
    code, _, err = cli("cache", "prune", *flags)
    assert (code, flags[0] in err) == (2, True)
    assert all(entry.exists() for entry in entries)


def test_only_the_products_own_files_are_removed(cli, entries, tmp_path):
    root, outside = tmp_path / "cache", add(tmp_path / "elsewhere", "export", "key")
    (root / "export" / outside.name).symlink_to(outside)
    foreign = [root / "notes.txt", root / "export/a.txt", entries[0] / ".DS_Store"]
    foreign += [root / "tool" / ("a" * 32) / name for name in ("data", "manifest.json")]
    for file in foreign:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"data": "sha256:mine"}')
    listed = {"file": "", "../a.txt": ""}
    signed = listed | {manifest.FILE: manifest._list_checksum(listed)}
    (entries[1] / manifest.FILE).write_text(json.dumps(signed))
    (entries[2].with_suffix(".draft") / "scratch").mkdir(parents=True)

    (entries[0] / "file").write_text("damaged")
    assert (add(root, "export", 1) / "file").stat().st_size == 10**6
    out = cli("cache", "prune")[1]
    assert out.startswith("Removed 4 entries")
    assert "No manifest lists another" in out
    assert {path for path in root.rglob("*") if path.is_file()} == set(foreign)
    assert (outside / "file").exists()


def test_what_a_run_has_used_is_spared(cli, entries, tmp_path):
    with in_use(tmp_path / "cache", time.time_ns()):
        assert Cache(tmp_path / "cache").has(*STAGES[2])
        assert "A run is using 1 entry" in cli("cache", "prune")[1]
        assert [entry.exists() for entry in entries] == [False, False, True]
    cli("cache", "prune")
    assert not entries[2].exists()


@pytest.mark.parametrize("place", ["../KEY", "a/../../KEY", "/KEY", "export/..", "export/name"])
def test_an_entry_cannot_lie_outside_the_cache(tmp_path, place):
    cache = Cache(tmp_path / "cache")
    with pytest.raises(PipelineError, match="cache"):
        cache.entry_at(cache.root / place.replace("KEY", "a" * 32), lambda folder: None)
    assert list(tmp_path.rglob("*")) == [cache.root]
