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

from ops.envs.settings import CLASSIC, GAMES
from pipeline import load_policy, open_trajectories

WIDTH, ACTIONS = 12, 17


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
        return [tower(seen.reshape(len(seen), -1), own, nn.relu) for own in ((WIDTH, ACTIONS, ACTIONS), (WIDTH, 1))]


class ScannedRNN(nn.Module):
    @nn.compact
    def __call__(self, steps):
        cell, memories = nn.GRUCell(WIDTH), [np.zeros(WIDTH, np.float32)]
        for step in steps:
            memories.append(cell(memories[-1], step)[0])
        return jax.numpy.stack(memories[1:])


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, seen):
        remembered = ScannedRNN()(nn.relu(nn.Dense(WIDTH)(seen)))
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
    return np.random.default_rng(1).random((3, *(shape or GAMES[CLASSIC].shape)), np.float32)


@pytest.mark.parametrize(
    ("network", "shape"),
    [(Symbolic(), ()), (Symbolic(critics=2), ()), (Pixels(), (63, 63, 3)), (Recurrent(), ())],
    ids=["ppo", "rnd", "pixels", "rnn"],
)
def test_the_last_saved_network_gives_flaxs_logits(cli, tmp_path, network, shape):
    expected = save(tmp_path / "run" / "policies", network, seen := observations(*shape), steps=(9, 10))
    reply = cli("import", tmp_path / "run", "--name=agent", "--json")
    assert "Classic" in reply.json["environment"]
    np.testing.assert_allclose(load_policy(reply.json["paths"][0]).logits(seen), expected, rtol=1e-3, atol=1e-4)


def test_an_older_orbaxs_single_file_is_read(cli, tmp_path):
    params = Symbolic().init(jax.random.PRNGKey(0), seen := observations())
    (step := tmp_path / "policies/10/default").mkdir(parents=True)
    (step / "checkpoint").write_bytes(to_bytes(TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))))
    [agent] = cli("import", "policies", "--name=agent", "--json").json["paths"]
    np.testing.assert_allclose(load_policy(agent).logits(seen), Symbolic().apply(params, seen)[0], atol=1e-4)


def test_a_damaged_or_foreign_checkpoint_is_refused(cli, tmp_path):
    save(tmp_path / "other", Symbolic(critics=0), observations())
    assert "it is no network of ppo.py" in cli("import", "other", "--name=agent").err
    save(tmp_path / "policies", Symbolic(), observations())
    max(filter(Path.is_file, (tmp_path / "policies").rglob("*")), key=lambda file: file.stat().st_size).unlink()
    assert "Orbax can't read a network from it" in cli("import", "policies", "--name=agent").err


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
