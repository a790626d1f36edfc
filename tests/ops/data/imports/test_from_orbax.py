"""Checkpoints that Orbax writes, of networks whose layers are made in Craftax_Baselines' order."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.serialization import to_bytes
from flax.training.train_state import TrainState

from ops.envs.settings import CLASSIC, CRAFTAX_GAMES
from pipeline import load_policy, open_trajectories

WIDTH, ACTIONS, LABEL = 12, 17, 6


def tower(features, widths, activation):
    for width in widths[:-1]:
        features = activation(nn.Dense(width)(features))
    return nn.Dense(widths[-1])(features)


class Symbolic(nn.Module):
    critics: int = 1

    @nn.compact
    def __call__(self, seen):
        return [tower(seen, (WIDTH, WIDTH, WIDTH, outputs), nn.tanh) for outputs in (ACTIONS, *[1] * self.critics)]


class Pixels(nn.Module):
    @nn.compact
    def __call__(self, seen):
        for _ in range(3):
            seen = nn.max_pool(nn.relu(nn.Conv(32, (5, 5))(seen)), (3, 3), (3, 3))
        return [
            tower(seen.reshape(len(seen), -1), widths, nn.relu) for widths in ((WIDTH, ACTIONS, ACTIONS), (WIDTH, 1))
        ]


class PixelsWithLabel(nn.Module):
    """The language-model fork's, whose hidden state joins the frame's features."""

    @nn.compact
    def __call__(self, seen):
        for _ in range(3):
            seen = nn.max_pool(nn.relu(nn.Conv(32, (5, 5))(seen)), (3, 3), (3, 3))
        joined = jax.numpy.pad(seen.reshape(len(seen), -1), ((0, 0), (0, LABEL)))
        return [tower(joined, widths, nn.relu) for widths in ((WIDTH, ACTIONS, ACTIONS), (WIDTH, 1))]


class ScannedRNN(nn.Module):
    cell_name: str

    @nn.compact
    def __call__(self, steps):
        cell, memories = nn.GRUCell(WIDTH, name=self.cell_name), [np.zeros(WIDTH, np.float32)]
        for step in steps:
            memories.append(cell(memories[-1], step)[0])
        return jax.numpy.stack(memories[1:])


class Recurrent(nn.Module):
    cell_name: str = "GRUCell_1"  # as ppo_rnn.py saves it, since it first makes a cell only to get an empty memory

    @nn.compact
    def __call__(self, seen):
        remembered = ScannedRNN(self.cell_name)(nn.relu(nn.Dense(WIDTH)(seen)))
        return [tower(remembered, (WIDTH, WIDTH, outputs), nn.relu) for outputs in (ACTIONS, 1)]


def save(folder, network, seen, steps=(1_000_000_000,)):
    """Returns the logits of the last."""
    generator, shapes = np.random.default_rng(0), jax.eval_shape(network.init, jax.random.PRNGKey(0), seen)
    with ocp.CheckpointManager(folder, ocp.PyTreeCheckpointer()) as manager:
        for step in steps:
            params = jax.tree.map(lambda leaf: jax.numpy.asarray(generator.normal(0, 0.1, leaf.shape), "f4"), shapes)
            manager.save(step, TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(1e-3)))
    return jax.jit(network.apply)(params, seen)[0]


def observations(*shape):
    return np.random.default_rng(1).random((3, *(shape or CRAFTAX_GAMES[CLASSIC].shape)), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (Symbolic(), ()),
        (Symbolic(critics=2), ()),
        (Pixels(), (63, 63, 3)),
        (Recurrent(), ()),
        (Recurrent("GRUCell_0"), ()),
    ],
    ids=["ppo", "rnd", "pixels", "rnn", "rnn with one cell"],
)
def test_the_last_saved_network_gives_flaxs_logits(cli, tmp_path, network, shape):
    seen = observations(*shape)
    expected = save(tmp_path / "run" / "policies", network, seen, steps=(9, 10))
    reply = cli("import", tmp_path / "run", "--name=agent", "--json")
    assert "Classic" in reply.json["environment"]
    np.testing.assert_allclose(load_policy(reply.json["paths"][0]).logits(seen), expected, rtol=1e-3, atol=1e-4)


def test_an_older_orbaxs_single_file_is_read(cli, tmp_path):
    seen = observations()
    params = Symbolic().init(jax.random.PRNGKey(0), seen)
    step = tmp_path / "policies/10/default"
    step.mkdir(parents=True)
    (step / "checkpoint").write_bytes(to_bytes(TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))))
    [agent] = cli("import", "policies", "--name=agent", "--json").json["paths"]
    np.testing.assert_allclose(load_policy(agent).logits(seen), Symbolic().apply(params, seen)[0], atol=1e-4)


def test_a_damaged_or_foreign_checkpoint_is_refused(cli, tmp_path):
    save(tmp_path / "other", Symbolic(critics=0), observations())
    assert "it is no network of ppo.py" in cli("import", "other", "--name=agent").err
    save(tmp_path / "policies", Symbolic(), observations())
    max(filter(Path.is_file, (tmp_path / "policies").rglob("*")), key=lambda file: file.stat().st_size).unlink()
    assert "Orbax can't read a network from it" in cli("import", "policies", "--name=agent").err


def test_a_flax_network_that_reads_hidden_states_is_not_taken_for_the_torch_one(cli, tmp_path):
    save(tmp_path / "policies", PixelsWithLabel(), observations(63, 63, 3))
    np.savez("stats.npz", mean=np.zeros(LABEL), std=np.ones(LABEL))
    reply = cli("import", "policies", "--name=agent", "--stats=stats.npz")
    assert (reply.status, "takes 134 features" in reply.err) == (2, True), reply.err


def test_a_checkpoint_that_came_through_a_mac_is_the_same_checkpoint(cli, tmp_path):
    save(tmp_path / "policies", Symbolic(), observations())
    [first] = cli("import", "policies", "--name=agent", "--json").json["paths"]
    for path in list((tmp_path / "policies").rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    [again] = cli("import", "policies", "--name=agent", "--home=other", "--json").json["paths"]
    assert Path(again).name == Path(first).name


@pytest.mark.slow
def test_an_imported_agent_plays_the_dataset_and_is_the_reports_reference(cli, tmp_path):
    save(tmp_path / "policies", Recurrent(), observations())
    [agent] = cli("import", "policies", "--name=agent", "--json").json["paths"]
    settings = ["ppo.checkpoint=agent", "dataset={labelled: false, shards: 1}", "awr={arms: [bc], seeds: [0]}"]
    settings = [f"--set={setting}" for setting in (*settings, "evaluation={video: none, curve: 1}")]
    result = cli("run", "smoke", *settings, "--json").json
    [shard] = [row["path"] for row in result["assets"] if row["asset"] == "trajectories"]
    episode = next(open_trajectories(shard).episodes())
    log_probs = jax.nn.log_softmax(load_policy(agent).logits(episode.observations[:-1]))
    np.testing.assert_allclose(episode.log_probs, log_probs[np.arange(len(episode)), episode.actions], atol=1e-4)
    assert "ppo" in json.loads(Path(result["report"], "summary.json").read_text())["references"]
    assert "imported_policy[agent/0]" in cli("lineage", shard).out
    assert "plays Craftax-Classic" in cli("status", "smoke", *settings, "--set=env.name=Craftax-Symbolic-v1").err
    assert "has no agent other" in cli("status", "smoke", "--set=ppo.checkpoint=other").err
