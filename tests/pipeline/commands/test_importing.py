import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ops.data.imports import imported
from ops.data.imports.scanning import Scanner
from ops.data.views import ShardView
from ops.envs.settings import CLASSIC, CLASSIC_PIXELS, FULL
from pipeline import open_trajectories
from resources.files import sha256_of_file
from resources.store.artifact import Artifact
from tests.helpers import flip_a_bit
from tests.pipeline.commands.old_files import (
    ENVS,
    STEPS,
    arrays_of,
    episodes_in,
    health_labels,
    real_play,
    save,
    without,
)

WITH_GAPS = [0, 1, 2, 3, 4, 5, 6, 8, 10, 11]


def halved(arrays):
    return arrays | {key: arrays[key].astype(np.float16) for key in ("obs", "next_obs")}


def as_bits(arrays, size=1323):
    bits = np.packbits(arrays["obs"][:, :size].astype(bool), axis=1, bitorder="little")
    stated = {} if size == 8217 else {"obs_map_dim": np.array(size)}
    return without(arrays, "obs", "next_obs") | {"obs_map_bits": bits, "obs_aux": arrays["obs"][:, size:], **stated}


def as_map(arrays, size=1323):
    return without(arrays, "obs") | {
        "obs_map": arrays["obs"][:, :size].astype("f2"),
        "obs_aux": arrays["obs"][:, size:],
    }


def as_bytes(arrays):
    return arrays | {key: np.round(arrays[key] * 255).astype(np.uint8) for key in ("obs", "next_obs")}


def loosely_typed(arrays):
    loose = {"done": arrays["done"].astype("f4"), "reward": arrays["reward"].astype(">f8")}
    return without(arrays, "next_obs") | loose | {"obs": np.asfortranarray(arrays["obs"])}


def take_in(cli, *arguments):
    reply = cli("import", *arguments, "--name=old", "--json")
    assert reply.status == 0, reply.err
    return reply.json


def stored(document):
    """By their first log-probability, which is random."""
    return {e.log_probs[0]: e for path in document["paths"] for e in open_trajectories(path).episodes()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "form", "tolerance"),
    [
        (CLASSIC, dict, 0),
        (CLASSIC, halved, 1e-3),
        (CLASSIC, as_bits, 0),
        (CLASSIC, as_map, 0),
        (CLASSIC, loosely_typed, 0),
        pytest.param(CLASSIC_PIXELS, dict, 0, marks=pytest.mark.slow),
        pytest.param(CLASSIC_PIXELS, as_bytes, 0.501 / 255, marks=pytest.mark.slow),  # the file rounds to whole bytes
        pytest.param(FULL, dict, 0, marks=pytest.mark.slow),
        pytest.param(FULL, lambda arrays: as_bits(arrays, 8217), 0, marks=pytest.mark.slow),
        pytest.param(FULL, lambda arrays: as_map(arrays, 8217), 0, marks=pytest.mark.slow),
    ],
)
def test_each_form_gives_the_episodes_that_were_played_across_borders_and_gaps(cli, tmp_path, game, form, tolerance):
    play = real_play(game)
    folder, has_next = save(tmp_path / "old files", play, WITH_GAPS, form), "next_obs" in form(arrays_of(play, 0))
    before = {path: sha256_of_file(path) for path in folder.iterdir()}
    document = take_in(cli, folder, "--shard-steps=300")
    episodes, expected = stored(document), episodes_in(play, WITH_GAPS)

    assert (document["steps"], document["episodes"]) == (len(WITH_GAPS) * STEPS * ENVS, len(expected))
    assert len(document["paths"]) > 1
    assert any(len(steps) > 2 * STEPS and play.done[steps[-1], env] for env, steps in expected)
    for env, steps in expected:
        episode, is_done = episodes.pop(play.log_prob[steps[0], env]), play.done[steps[-1], env]
        is_known = has_next and not is_done
        seen = play.obs[[*steps, steps[-1] + is_known], env]
        np.testing.assert_allclose(episode.observations, seen, rtol=0, atol=tolerance)
        assert np.array_equal(episode.actions, play.action[steps, env])
        assert np.array_equal(episode.rewards, play.reward[steps, env])
        assert (episode.end, episode.last_is_repeated) == ("terminated" if is_done else "cut", not is_known)
    assert episodes == {}
    assert {path: sha256_of_file(path) for path in folder.iterdir()} == before


def test_hidden_states_are_averaged_over_tokens_and_rows_of_zeros_are_counted_and_masked(cli, tmp_path):
    play = real_play()
    labels = np.stack([health_labels(play), health_labels(play) * 3], axis=2)
    labels[5:9, 1] = 0
    save(tmp_path / "old", play, [0, 1], hidden_state=labels)
    document = take_in(cli, save(tmp_path / "old", play, [2]))  # this file has none
    assert document["missing_labels"] == 4 + STEPS * ENVS

    expected = labels.astype("f4").mean(axis=2)
    expected[5:9, 1] = expected[2 * STEPS :] = np.nan
    found = {a.episode.log_probs[0]: a for a in ShardView(Artifact.open(document["paths"][0])).episodes()}
    for env, steps in episodes_in(play, range(3)):
        np.testing.assert_array_equal(found[play.log_prob[steps[0], env]].hidden_states, expected[steps, env])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_texts_are_left_out_unopened_and_plain_ones_are_kept(cli, tmp_path, caplog):
    shape = real_play().done.shape
    texts = {"text_obs": np.full(shape, Trap(tmp_path / "oops")), "text_generated": np.full(shape, "Go north. ☃")}
    document = take_in(cli, save(tmp_path / "old", real_play(), [0], return_to_go=np.zeros(shape), **texts))
    first = next(ShardView(Artifact.open(document["paths"][0])).episodes())
    assert (first.prompts, first.generated[0]) == (None, "Go north. ☃")
    assert "Left out text_obs: it needs pickle" in caplog.text
    assert "Left out return_to_go" in caplog.text
    assert not (tmp_path / "oops").exists()


def test_files_folders_and_globs_name_the_same_import(cli, tmp_path):
    folder = save(tmp_path / "run [1]", real_play(), range(3))
    np.savez(folder / "hidden_state_stats.npz", mean=np.zeros(2), std=np.ones(2))
    ways = [[folder], sorted(folder.glob("traj*"), reverse=True), ["run*/trajectories_*.npz"]]
    found = [take_in(cli, *way, "--home", tmp_path / str(number)) for number, way in enumerate(ways)]
    assert len({Path(document["paths"][0]).name for document in found}) == 1


def test_a_folder_gives_what_its_links_lead_to_and_nothing_hidden(cli, tmp_path):
    folder = save(tmp_path / "runs", real_play(), [0])
    (folder / "linked").symlink_to(save(tmp_path / "scratch", real_play(), [2, 3]))
    save(folder / ".Trash", real_play(), [5])
    (folder / "._trajectories_batch_000000.npz").write_bytes(b"\0\5\26\7")
    assert take_in(cli, folder)["steps"] == 3 * STEPS * ENVS


def test_numbers_that_follow_in_another_run_are_not_joined(cli, tmp_path, caplog):
    folder = save(tmp_path / "old", real_play(), [0, 5])
    (folder / "trajectories_batch_000005.npz").rename(folder / "trajectories_batch_000001.npz")
    assert take_in(cli, folder)["episodes"] == len(episodes_in(real_play(), [0, 5]))
    assert "does not begin where" in caplog.text


def test_more_files_add_shards_and_the_same_files_add_nothing_even_once_moved(cli, tmp_path):
    folder = save(tmp_path / "old", real_play(), range(3))
    first = take_in(cli, folder)
    second = take_in(cli, save(folder, real_play(), [5, 6]))
    assert (second["paths"][:1], second["new_shards"], second["steps"]) == (first["paths"], 1, 5 * STEPS * ENVS)

    flip_a_bit(Path(first["paths"][0], "episodes.parquet"))
    cli("verify", "--repair")
    again = take_in(cli, shutil.move(folder, tmp_path / "moved"))
    assert (again["paths"], again["new_shards"], cli("verify").status) == (second["paths"], 0, 0)


def test_an_interrupted_import_is_not_usable_and_carries_on_where_it_stopped(cli, tmp_path, monkeypatch):
    arguments, build, built = (save(tmp_path / "old", real_play(), range(12)), "--shard-steps=300"), imported.build, []

    def build_all_but_the_second(job):
        built.append(job.name)
        if len(built) == 2:
            raise KeyboardInterrupt
        return build(job)

    monkeypatch.setattr(imported, "build", build_all_but_the_second)
    assert cli("import", *arguments, "--name=old").status == 130
    assert cli("status", "smoke", "--set=dataset.imported=old", "--json").json["error"]["field"] == "dataset.imported"
    monkeypatch.setattr("ops.data.imports.scanning.read_rollout", None)  # the files are not checked again
    assert take_in(cli, *arguments)["steps"] == 12 * STEPS * ENVS
    assert built[:3] == ["imported[old/0]", "imported[old/1]", "imported[old/1]"]


def spoiled(key, change):
    def spoil(path):
        arrays = arrays_of(real_play(), 1)
        np.savez(path, **without(arrays, key) | ({key: change(arrays.get(key))} if change else {}))

    return spoil


def with_value(value):
    return lambda array: np.where(np.arange(len(array)) == 7, value, array.T).T


def with_a_huge_header(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("obs.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"shape": (10**12, 1345), "fortran_order": False, "descr": "<f4"})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "cut off"),
        (lambda path: path.write_text("version https://git-lfs"), "not an NPZ archive"),
        (with_a_huge_header, "shorter than its header"),
        (spoiled("reward", lambda array: array[:-1]), "reward has 127 rows, but obs has 128"),
        (spoiled("reward", with_value(np.nan)), "reward holds a NaN or an infinity, in row 7"),
        (spoiled("obs", with_value(np.nan)), "obs holds a NaN"),
        (spoiled("obs", lambda array: array[:, :100]), "next_obs has another shape than obs"),
        (spoiled("obs", lambda array: array - 0.5), "other than 0 and 1"),
        (spoiled("action", with_value(17)), "action is 17 in row 7"),
        (spoiled("action", lambda array: array.astype(object)), "not numbers"),
        (spoiled("done", None), "no array done"),
        (spoiled("next_obs", lambda array: array[::-1]), "next_obs follows obs for no number"),
        (spoiled("hidden_state", lambda _: np.full((128, 3), np.inf, "f2")), "hidden_state holds a NaN or an infinity"),
    ],
)
def test_a_bad_file_stops_the_import_by_name_unless_it_is_skipped(cli, tmp_path, spoil, cause):
    folder = save(tmp_path / "old", real_play(), range(3))
    bad = folder / "trajectories_batch_000001.npz"
    spoil(bad)
    reply = cli("import", folder, "--name=old", "--json")
    assert (reply.status, reply.json["error"]["file"]) == (2, str(bad))
    assert cause in reply.err
    assert not (tmp_path / ".craftline" / "store").exists()

    document = take_in(cli, folder, "--skip-bad")
    assert document["episodes"] == len(episodes_in(real_play(), [0, 2]))
    [listed] = json.loads(Path(document["paths"][0], "manifest.json").read_text())["settings"]["skipped"]
    assert (listed["name"], cause in listed["problem"]) == (bad.name, True)


@pytest.mark.parametrize(
    ("form", "option", "cause"),
    [
        (lambda a: as_bits(a | {"obs": np.zeros_like(a["obs"])}), "--skip-bad", "it has no next_obs"),
        *((as_bits, f"--num-envs={count}", f"contradicts --num-envs {count}, and fits 4") for count in (1, 2, 8, 128)),
        (lambda a: a | {key: np.zeros_like(a[key]) for key in ("obs", "next_obs")}, "--skip-bad", "fits 1 and 2"),
        (as_bits, "--num-envs=5", "don't divide"),
        (dict, "--num-envs=8", "contradicts --num-envs 8, and fits 4"),
        (dict, "--num-envs=128", "contradicts"),
    ],
)
def test_num_envs_is_asked_for_or_refused_and_never_guessed(cli, tmp_path, form, option, cause):
    reply = cli("import", save(tmp_path / "old", real_play(), [0], form), "--name=old", option, "--json")
    assert (reply.status, reply.json["error"]["field"]) == (2, "num-envs")
    assert cause in reply.err


@pytest.mark.parametrize(
    "game", [CLASSIC, *(pytest.param(game, marks=pytest.mark.slow) for game in (FULL, CLASSIC_PIXELS))]
)
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_without_next_obs_the_number_of_environments_is_read_from_the_observations(tmp_path, game, count):
    play = real_play(game)
    for start in range(0, 300, 60):
        arrays = {key: np.concatenate(column[start : start + 60, :count]) for key, column in play._asdict().items()}
        path = tmp_path / f"{start}.npz"
        np.savez(path, **arrays)
        assert Scanner(tmp_path / "log", None, with_labels=False).scan(path).num_envs == count
