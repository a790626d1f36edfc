from argparse import Namespace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from pipeline import load_policy
from tests.helpers import TOY
from tests.pipeline.commands.test_importing import Trap

OBS, ACTIONS, WIDTH, LABEL = 1345, 17, 16, 6
LAYOUTS = ["symbolic", "dual_concat", "concat_raw", "gated_proj", "residual_gated", "pixels", "pixels_hidden"]
MEAN, STD = np.linspace(-2, 2, LABEL), np.linspace(0.5, 3, LABEL)
OF_THE_TOY = np.zeros(LABEL), np.ones(LABEL)


def state_dict(layout, label=LABEL, features=512, actions=ACTIONS):
    torch.manual_seed(0)
    if layout.startswith("pixels"):
        joined = features + label if layout == "pixels_hidden" else features
        sizes = {"actor_fc1": (joined, WIDTH), "actor_fc2": (WIDTH, actions), "actor_fc3": (actions, actions)}
        layers = {f"conv{n}": nn.Conv2d(3 if n == 1 else 32, 32, 5, padding=2) for n in (1, 2, 3)}
    else:
        joined = {"symbolic": OBS, "concat_raw": WIDTH + label, "residual_gated": WIDTH}.get(layout, 2 * WIDTH)
        sizes = {"actor_fc1": (joined, WIDTH), "actor_fc2": (WIDTH, WIDTH), "actor_out": (WIDTH, actions)}
        layers = {}
        if layout == "symbolic":
            sizes["actor_fc3"] = (WIDTH, WIDTH)
        elif layout == "dual_concat":
            sizes |= {"actor_obs_fc1": (OBS, WIDTH), "actor_hidden_fc1": (label, WIDTH)}
        else:
            sizes |= {"encoder_fc1": (OBS, WIDTH), "encoder_fc2": (WIDTH, WIDTH), "encoder_fc3": (WIDTH, WIDTH)}
            sizes["actor_fc2"] = sizes.pop("actor_out")
            if layout != "concat_raw":
                sizes["hidden_proj"], layers["hidden_ln"] = (label, WIDTH), nn.LayerNorm(label)
    layers |= {name: nn.Linear(*size) for name, size in (sizes | {"critic_fc1": (joined, WIDTH)}).items()}
    weights = {name: 2 * t + 0.02 * torch.randn_like(t) for name, t in nn.ModuleDict(layers).state_dict().items()}
    return weights | ({"hidden_gate_logit": torch.tensor(0.3)} if "hidden_ln" in layers else {})


def plain_logits(layout, weights, obs, raw):
    """One observation, in NumPy."""
    w, h = {name: tensor.double().numpy() for name, tensor in weights.items()}, (raw - MEAN) / STD

    def fc(name, x):
        return w[f"{name}.weight"] @ x + w[f"{name}.bias"]

    if layout.startswith("pixels"):
        x = obs.transpose(2, 0, 1)
        for name in ("conv1", "conv2", "conv3"):
            patches = sliding_window_view(np.pad(x, [(0, 0), (2, 2), (2, 2)]), (5, 5), axis=(1, 2))
            x = np.einsum("chwij,ocij->ohw", patches, w[f"{name}.weight"]) + w[f"{name}.bias"][:, None, None]
            x = sliding_window_view(np.maximum(x, 0), (3, 3), axis=(1, 2))[:, ::3, ::3].max(axis=(3, 4))
        x = np.concatenate([x.ravel(), h if layout == "pixels_hidden" else []])
        return fc("actor_fc3", np.maximum(fc("actor_fc2", np.maximum(fc("actor_fc1", x), 0)), 0))
    if layout == "symbolic":
        return fc("actor_out", np.tanh(fc("actor_fc3", np.tanh(fc("actor_fc2", np.tanh(fc("actor_fc1", obs)))))))
    if layout == "dual_concat":
        x = np.concatenate([np.tanh(fc("actor_obs_fc1", obs)), np.tanh(fc("actor_hidden_fc1", h))])
        return fc("actor_out", np.tanh(fc("actor_fc2", np.tanh(fc("actor_fc1", x)))))
    x = np.tanh(fc("encoder_fc3", np.tanh(fc("encoder_fc2", np.tanh(fc("encoder_fc1", obs))))))
    if layout == "concat_raw":
        x = np.r_[x, h]
    else:
        normed = (h - h.mean()) / np.sqrt(h.var() + 1e-5) * w["hidden_ln.weight"] + w["hidden_ln.bias"]
        gated = np.tanh(fc("hidden_proj", normed)) / (1 + np.exp(-w["hidden_gate_logit"]))
        x = np.r_[x, gated] if layout == "gated_proj" else x + gated
    return fc("actor_fc2", np.tanh(fc("actor_fc1", x)))


@pytest.fixture
def take_in(cli):
    def take_in(weights, *options, stats=None, name="old"):
        torch.save(weights, "model.pth")
        if stats is not None:
            np.savez("hidden_state_stats.npz", mean=stats[0], std=stats[1])
            options = (*options, "--stats=hidden_state_stats.npz")
        return cli("import", "model.pth", "--name", name, "--json", *options)

    return take_in


def stats_for(layout):
    return None if layout in ("symbolic", "pixels") else (MEAN, STD)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognised_and_gives_the_logits_of_a_plain_forward_pass(take_in, layout):
    is_pixels, generator = layout.startswith("pixels"), np.random.default_rng(0)
    weights = state_dict(layout, actions=43 if is_pixels else ACTIONS)
    document = take_in(weights, stats=stats_for(layout)).json
    game = "Craftax-Pixels-v1" if is_pixels else "Craftax-Classic-Symbolic-v1"
    assert (document["layout"], document["environment"]) == (layout, game)

    seen, raw = generator.random((2, 130, 110, 3) if is_pixels else (2, OBS)), 3 * generator.normal(size=(2, LABEL))
    expected = [plain_logits(layout, weights, *pair) for pair in zip(seen, raw, strict=True)]
    np.testing.assert_allclose(load_policy(document["paths"][0]).logits(seen, raw), expected, rtol=1e-3, atol=1e-4)


def renamed(weights, before="", inside=""):
    return {before + name.replace("actor_fc1.", f"actor_fc1.{inside}"): tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    "saved",
    [
        lambda weights: renamed(weights, "module._orig_mod."),
        lambda weights: renamed(weights, "_orig_mod.module."),
        lambda weights: renamed(weights, inside="_checkpoint_wrapped_module."),
        lambda weights: {"state_dict": renamed(weights, "model."), "epoch": 3},
        lambda weights: {
            "model_state_dict": weights,
            "optimizer": {"state": {0: {"exp_avg": torch.tensor([torch.nan])}}},
            "best": np.float64(2.5),
            "args": Namespace(seed=1),
        },
    ],
)
def test_a_checkpoint_is_read_as_people_save_it(take_in, saved):
    weights = state_dict("concat_raw")
    [path] = take_in(saved(weights), stats=(MEAN, STD)).json["paths"]
    expected = plain_logits("concat_raw", weights, np.ones(OBS), np.ones(LABEL))
    np.testing.assert_allclose(load_policy(path).logits(np.ones((1, OBS)), np.ones((1, LABEL)))[0], expected, atol=1e-4)


@pytest.mark.slow
def test_imported_checkpoints_are_evaluated_and_compared_on_the_same_worlds(cli, take_in):
    paths = [
        take_in(state_dict(layout, features=128), stats=stats_for(layout) and OF_THE_TOY, name=layout).json["paths"][0]
        for layout in ("symbolic", "gated_proj", "pixels")
    ]
    short = ("--set=evaluation={episodes: 4, max_steps: 30}", "--json")
    assert cli("evaluate", paths[1], *short).json["error"]["field"] == "labeller"
    assert cli("evaluate", paths[1], "--experiment", TOY, "--set=labeller.width=5", *short).status == 2

    means = [cli("evaluate", path, "--experiment", TOY, *short).json["mean"] for path in paths]
    differences = cli("compare", *paths, "--experiment", TOY, *short).json["differences"]
    assert [(row["name"], row["over"]) for row in differences] == [
        (name, "4 paired worlds") for name in ("gated_proj", "pixels")
    ]
    assert [row["mean"] for row in differences] == pytest.approx([mean - means[0] for mean in means[1:]])


@pytest.mark.parametrize(("mean", "std"), [(5, 1), (0, 0.1), (0, 50)])
def test_a_labeller_of_the_right_width_that_does_not_fit_the_imported_statistics_is_refused(cli, take_in, mean, std):
    [path] = take_in(state_dict("concat_raw"), stats=(np.full(LABEL, mean), np.full(LABEL, std))).json["paths"]
    reply = cli("evaluate", path, "--experiment", TOY, "--set=evaluation={episodes: 2, max_steps: 2}")
    assert (reply.status, "was not trained with this labeller" in reply.err) == (2, True)


def test_shapes_that_fit_two_layouts_are_not_guessed_at(take_in):
    weights, stats = state_dict("gated_proj", label=WIDTH), (np.zeros(WIDTH), np.ones(WIDTH))
    assert take_in(weights, stats=stats).json["error"]["field"] == "layout"
    assert take_in(weights, "--layout=gated_proj", stats=stats).json["layout"] == "gated_proj"


@pytest.mark.parametrize(
    ("weights", "stats", "cause"),
    [
        (state_dict("dual_concat"), None, "Give --stats"),
        (state_dict("symbolic"), (MEAN, STD), "Leave out --stats"),
        (state_dict("dual_concat"), (MEAN[1:], STD[1:]), "hidden states 5 wide"),
        (state_dict("dual_concat"), (MEAN, STD * 0), "std holds a zero"),
        (state_dict("symbolic") | {"actor_out.bias": torch.tensor([torch.nan])}, None, "actor_out.bias holds a NaN"),
        ({"lstm.weight": torch.ones(2, 2)}, None, "layout is unknown"),
        ({"model": state_dict("symbolic"), "ema": state_dict("symbolic")}, None, "under model and ema"),
        (state_dict("concat_raw") | {"actor_fc3.weight": torch.ones(2, 2)}, (MEAN, STD), "layout is unknown"),
        (state_dict("symbolic") | {"actor_fc4.weight": torch.ones(WIDTH, WIDTH)}, None, "no place for actor_fc4"),
        (state_dict("dual_concat") | {"hidden_ln.weight": torch.ones(LABEL)}, (MEAN, STD), "no place for hidden_ln"),
        (state_dict("pixels") | {"obs_mean": torch.ones(3)}, None, "no place for obs_mean"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_refused_with_the_cause(take_in, weights, stats, cause):
    reply = take_in(weights, stats=stats)
    assert (reply.status, cause in reply.err) == (2, True), reply.err


def test_a_checkpoint_is_never_unpickled(take_in, tmp_path):
    assert take_in({"actor_fc1.weight": Trap(tmp_path / "oops")}).status == 2
    assert not (tmp_path / "oops").exists()
