"""A GPU rounds float32 to TF32 unless it is told not to. These watch what it would be told, at every layer."""

import numpy as np
import pytest
import torch
import transformers

from resources.models.dual_encoder import DualEncoder
from resources.models.encoder_labellers import VisionEncoderLabeller
from resources.models.labeller import LabellerConfig, Prompt
from resources.models.transformers_labeller import TransformersLabeller
from tests.ops.studies.clip.tiny import tiny_encoder

FRAME = np.zeros((40, 40, 3), np.uint8)


@pytest.fixture
def precisions():
    """Those of convolutions and matrix products, in a program that asks for TF32 as training scripts do."""
    seen = set()

    def record(*_):
        seen.add((torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))

    torch.set_float32_matmul_precision("high")
    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield seen
    kept = (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
    torch.set_float32_matmul_precision("highest")
    assert kept == ("high", True)


def config_of(folder, **settings):
    usual = {"revision": None, "layer": -1, "pooling": "mean", "chat": False, "dtype": "float32", "width": 16}
    return LabellerConfig(model=str(folder), fixed_prefix="", device="cpu", batch_size=2, **usual | settings)


def test_a_resnet_labels_in_full_precision(tmp_path, precisions):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    VisionEncoderLabeller(config_of(tmp_path, reads_images=True)).label([Prompt("unread", FRAME)])
    assert precisions == {("ieee", "ieee")}


def test_a_decoder_labels_and_generates_in_full_precision(save_tiny_model, precisions):
    labeller = TransformersLabeller(config_of(save_tiny_model(), layer=2, generate_tokens=2))
    labeller.generate([Prompt("A cow.")])
    labeller.label([Prompt("A cow.")])
    assert precisions == {("ieee", "ieee")}


def test_clip_embeds_in_full_precision(tmp_path, precisions):
    tiny_encoder(tmp_path)
    DualEncoder(str(tmp_path), None, "cpu", "clip.encoder.model").embed_images([FRAME])
    assert precisions == {("ieee", "ieee")}
