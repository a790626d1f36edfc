"""The model runner's bookkeeping and sampling kernels in plain torch, without speculative decoding.

`requests` maps a row of the batch to its request's slot, and `starts` bounds each row's tokens in the flat batch.
"""

import torch


def _rows(requests, starts):
    for row, request in enumerate(requests.tolist()):
        yield row, request, int(starts[row]), int(starts[row + 1])


def gather_block_table_cpu(table, output, requests, block_counts, _padded_rows):
    for row, request in enumerate(requests.tolist()):
        output[row, : block_counts[request]] = table[request, : block_counts[request]]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, request, start, stop in _rows(requests, starts) if enabled else ():
        at = positions[start:stop]
        slots[start:stop] = table[request, at // block_size] * block_size + at % block_size


def prepare_prefill_inputs_cpu(input_ids, _lookahead, requests, starts, all_tokens, prompt_lengths, computed):
    for _, request, start, stop in _rows(requests, starts):
        done = int(computed[request])
        if done < prompt_lengths[request]:
            input_ids[start:stop] = all_tokens[request, done : done + stop - start]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, stop in _rows(requests, starts):
        positions[start:stop] = computed[request] + torch.arange(stop - start)
        lengths[row] = computed[request] + stop - start


def prepare_mrope_positions_cpu(positions, prompt_positions, deltas, requests, starts, prompt_lengths, computed):
    axes = len(positions)
    for _, request, start, stop in _rows(requests, starts):
        at = computed[request] + torch.arange(stop - start)
        if computed[request] < prompt_lengths[request]:
            positions[:, start:stop] = prompt_positions[axes * request : axes * (request + 1), at]
        else:
            positions[:, start:stop] = at + deltas[request]


def combine_sampled_and_draft_tokens_cpu(input_ids, requests, last_sampled, starts, lengths, prompt_lengths, *_):
    for row, request, _start, stop in _rows(requests, starts):
        if lengths[row] > prompt_lengths[request]:
            input_ids[stop - 1] = int(last_sampled[request])
    return starts[1 : len(requests) + 1].long() - 1  # where to take logits


def post_update_cpu(requests, computed, last_sampled, counts, sampled, sampled_counts, _, starts, all_tokens, totals):
    for row, request, start, stop in _rows(requests, starts):
        computed[request] += stop - start
        if sampled_counts[row]:
            last_sampled[request] = all_tokens[request, totals[request]] = token = int(sampled[row, 0])
            totals[request] += 1
            if counts is not None:
                counts[request, token] += 1


def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, *_):
    scores = logits.double()
    for row, request in enumerate(requests.tolist()):
        if temperatures[request] > 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))))
            noise = -torch.empty_like(scores[row]).exponential_(generator=generator).log()
            scores[row] = scores[row] / (temperatures[request] if apply_temperature else 1) + noise
    return scores.argmax(dim=-1)


KERNELS = (
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
)
