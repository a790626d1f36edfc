import re
import shutil

import pytest

from pipeline import Damage, load_policy, open_trajectories
from resources.home import Home
from resources.store.artifact import Artifact
from resources.store.verify import verify
from tests.helpers import ONE_POLICY, build, flip_a_bit
from tests.pipeline.data.old_files import real_play, save

HARMS = {
    "delete": lambda path: path.unlink(),
    "shorten": lambda path: path.write_bytes(path.read_bytes()[:-2]),  # more than a final newline
    "flip": flip_a_bit,
}
EVERY_ASSET = (
    *ONE_POLICY,
    "dataset.shards=1",
    "labeller={generate_tokens: 2, inputs: both}",
    "online={arms: [real], total_steps: 16, num_envs: 2, rollout_steps: 8}",
    "evaluation={curve: 2, video: ppo/0}",
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return build(home := tmp_path_factory.mktemp("whole"), *EVERY_ASSET), home


def kinds_of_file(built):
    """One file for each asset and name, with numbers left out of the name."""
    return {
        (artifact.manifest.asset, re.sub(r"\d+", "", name)): (artifact, name)
        for artifact in built.values()
        for name in (*artifact.manifest.files, "manifest.json")
    }


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
def test_damage_to_each_kind_of_file_is_named_when_it_is_read_and_by_verify(whole, harm):
    built, home = whole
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
def test_the_public_readers_never_give_damaged_data(whole, tmp_path, harm):
    readers = {
        "trajectories[0]": lambda path: list(open_trajectories(path).episodes()),
        "awr_policy[real/0]": load_policy,
        "ppo_policy": load_policy,
    }
    for asset, read in readers.items():
        files = whole[0][asset].manifest.files
        for number, name in enumerate(
            n for n in files if "trajectories" in asset or n in ("policy.json", "weights.safetensors")
        ):
            harm((copy := shutil.copytree(whole[0][asset].path, tmp_path / asset / str(number))) / name)
            with pytest.raises(Damage, match=re.escape(name)):
                read(copy)


def test_repair_and_a_run_restore_every_asset_byte_for_byte(whole, tmp_path):
    built, home = whole[0], shutil.copytree(whole[1], tmp_path / "home")
    for number, artifact in enumerate(built.values()):
        list(HARMS.values())[number % 3](home / artifact.path.relative_to(whole[1]) / max(artifact.manifest.files))
    assert len(verify(Home.at(home).store, repair=True).set_aside) == len(built)
    again = build(home, *EVERY_ASSET)
    assert verify(Home.at(home).store).damaged == []
    assert {name: own.manifest.digest for name, own in again.items()} == {
        n: own.manifest.digest for n, own in built.items()
    }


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
