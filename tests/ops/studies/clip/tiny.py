"""The CLIP study at its smallest."""

import string

import torch
import transformers

TINY = (
    "ppo={total_steps: 128, num_envs: 4, rollout_steps: 8, minibatches: 2, epochs: 1}",
    "clip={seeds: [0], frame_size: 36, probe_states: 16, robustness: {kinds: [all], severities: [mild]}}",
    "clip.rainbow={warm_up: 32, batch_size: 8, multi_step: 3, replay_period: 8, target_period: 4, capacity: 100}",
    "clip.ppg={policy_updates: 3, auxiliary_epochs: 1}",
    "evaluation={episodes: 2, max_steps: 6}",
    "execution.checkpoint_seconds=0",
)


def tiny_encoder(folder, longest=160):
    """The setting for a folder that holds CLIP's architecture and tokenizer, tiny and with random weights."""
    letters = string.ascii_lowercase + string.digits + ".,'"
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1, "pad_token_id": len(tokens) - 1}
    text = sizes | ends | {"vocab_size": len(tokens), "max_position_embeddings": longest}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 32}, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(folder)
    tokenizer = transformers.CLIPTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.CLIPProcessor(images, tokenizer).save_pretrained(folder)
    return f"clip.encoder.model={folder}"
