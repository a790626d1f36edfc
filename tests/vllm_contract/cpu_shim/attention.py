"""Paged causal attention in plain torch. A cache is (blocks, key-value heads, block size, head size)."""

from itertools import pairwise

import torch


def cpu_attn_get_scheduler_metadata(**_):
    """The compiled kernel's plan for its threads, which isn't needed here."""


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    used = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[used]
    value_cache[blocks, :, offsets] = value[used]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    assert (options["causal"], options["sliding_window"], options["softcap"]) == (True, -1, 0)
    for row, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.arange(length) <= torch.arange(length - (stop - start), length)[:, None]
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1), keys, values, attn_mask=visible, scale=scale, enable_gqa=True
        )
        output[start:stop] = attended.transpose(0, 1)


KERNELS = (cpu_attn_get_scheduler_metadata, cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache)
