import base64
import itertools
import re
import shutil

import pytest

from pipeline import CraftlineError, Damage, load_policy, open_trajectories
from resources.files import read_record, write_record
from resources.home.inbox import Inbox
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import verify
from tests.helpers import build, flip_a_bit
from tests.pipeline.commands.old_files import real_play, save

HARMS = {
    "delete": lambda path: path.unlink(),
    "shorten": lambda path: path.write_bytes(path.read_bytes()[:-2]),  # more than a final newline
    "flip": flip_a_bit,
}


@pytest.fixture(params=["main_study", pytest.param("further_studies", marks=pytest.mark.slow)])
def stored(request):
    return request.getfixturevalue(request.param)


def kinds_of_file(built):
    """One file for each asset and name, with numbers left out of the name."""
    return {
        (artifact.manifest.asset, re.sub(r"\d+", "", name)): (artifact, name)
        for artifact in built
        for name in (*artifact.manifest.files, "manifest.json")
    }


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_damage_to_each_kind_of_file_is_named_when_it_is_read_and_by_verify(stored, harm):
    home, built, _ = stored
    for artifact, name in kinds_of_file(built).values():
        kept = (path := artifact.path / name).read_bytes()
        harm(path)
        try:
            with pytest.raises(Damage, match=re.escape(str(path))):
                Home.at(home).store.find(artifact.manifest.asset, artifact.manifest.fingerprint).verified_path(name)
            assert [damage.file for damage in verify(Home.at(home).store).damaged] == [str(path)]
        finally:
            path.write_bytes(kept)
    print(f"{len(kinds_of_file(built))} kinds of file")


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_the_public_readers_never_give_damaged_data(main_study, tmp_path, harm):
    built = {artifact.manifest.name: artifact for artifact in main_study.artifacts}
    readers = {
        "trajectories[0]": lambda path: list(open_trajectories(path).episodes()),
        "awr_policy[real/0]": load_policy,
        "ppo_policy": load_policy,
    }
    for asset, read in readers.items():
        files = built[asset].manifest.files
        for number, name in enumerate(
            n for n in files if "trajectories" in asset or n in ("policy.json", "weights.safetensors")
        ):
            harm((copy := shutil.copytree(built[asset].path, tmp_path / asset / str(number))) / name)
            with pytest.raises(Damage, match=re.escape(name)):
                read(copy)


@pytest.mark.slow
def test_repair_and_a_run_restore_every_asset_byte_for_byte(stored, tmp_path):
    home = shutil.copytree(stored.home, tmp_path / "home")
    for harm, artifact in zip(itertools.cycle(HARMS.values()), stored.artifacts):
        harm(home / artifact.path.relative_to(stored.home) / max(artifact.manifest.files))
    assert len(verify(Home.at(home).store, repair=True).set_aside) == len(stored.artifacts)
    again = stored.build(home)
    assert verify(Home.at(home).store).damaged == []
    assert [artifact.manifest.ref for artifact in again] == [artifact.manifest.ref for artifact in stored.artifacts]


def change_a_fingerprint(path):
    """What is left is still JSON of the right shape."""
    text = path.read_text()
    digit = re.search(r'"([0-9a-f])[0-9a-f]{23}', text)
    path.write_text(text[: digit.start(1)] + ("1" if digit[1] == "0" else "0") + text[digit.end(1) :])


@pytest.mark.slow
@pytest.mark.parametrize("harm", [HARMS["shorten"], flip_a_bit, change_a_fingerprint])
def test_a_damaged_plan_stops_gc_until_a_run_has_written_it_again(cli, toy_home, harm):
    harm(plan := toy_home / "plans" / "toy.json")
    refused = cli("gc", "--home", toy_home, "--delete", "--json")
    assert (refused.status, refused.json["error"]["file"]) == (2, str(plan))
    assert build(toy_home).rebuilt == set()
    assert cli("gc", "--home", toy_home, "--json").json["garbage"] == []


@pytest.mark.slow
@pytest.mark.parametrize("harm", [HARMS["shorten"], flip_a_bit, change_a_fingerprint])
def test_damage_to_a_small_record_is_named_and_never_read(cli, tmp_path, caplog, harm):
    home, inbox = Home.at(None), Inbox(tmp_path)
    home.models.update({"a/model": {"revision": "f" * 40}})
    harm(home.models.path)
    assert home.models.read() == {}
    assert str(home.models.path) in caplog.text

    cli("import", save(tmp_path / "old", real_play(), [0]), "--name=old")
    harm(home.catalogue("old"))
    assert cli("inspect", "old", "--json").json["error"]["file"] == str(home.catalogue("old"))

    inbox.ask("asker", "pair", [base64.b64decode("f" * 40)] * 2)
    harm(waiting := inbox.waiting()["pair"])
    with pytest.raises(CraftlineError, match=re.escape(str(waiting))):
        inbox.clips(waiting)


def test_no_flipped_bit_of_a_record_goes_unnoticed(tmp_path):
    write_record(path := tmp_path / "record.json", content := {"a/model": {"revision": "f0"}, "count": 12})
    whole = path.read_bytes()
    for place, bit in itertools.product(range(len(whole)), range(8)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"checksum|decode|column"):
            read_record(path)
    path.write_bytes(whole)
    assert read_record(path) == content


@pytest.mark.slow
def test_damaged_imports_are_set_aside_and_never_deleted(cli, tmp_path):
    files = save(tmp_path / "old", real_play(), [0])
    [path] = cli("import", files, "--name=old", "--json").json["paths"]
    flip_a_bit(Artifact.open(path).path / "episodes.parquet")
    repaired = cli("verify", "--repair", "--json")
    assert "can't be rebuilt" in repaired.err
    assert cli("gc", "--unregister", "--delete").status == 0
    [kept] = repaired.json["set_aside"]
    assert [damage.file for damage in Artifact.open(kept).damage()] == [f"{kept}/episodes.parquet"]
    assert cli("import", files, "--name=old", "--json").json["paths"] == [path]
    assert cli("verify").status == 0
