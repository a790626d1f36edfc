"""The `writings` asset holds the writer's reply to each of a shard's prompts, and the part of it that is read.

A *shard* is one piece of the dataset. The *writer* is a chat model, and the *labeller* then turns its text into a
vector. Every labeller and every control reads the same writings. The replies are also kept in the home as they arrive,
so this op saves no progress of its own.
"""

from contextlib import closing

import polars as pl

from ops.job import Job
from ops.llm.labels.settings import WRITINGS, WritingsRecipe
from ops.llm.labels.writer import Writer, Writing
from ops.llm.text.settings import PROMPTS
from ops.llm.text.template import load_template
from resources.store.manifest import Summary
from resources.store.tables import read_table, write_table


def build(job: Job[WritingsRecipe]) -> Summary:
    """Have the writer reply to each distinct prompt of one shard, and store a row for every prompt."""
    stored_prompts = job.one("prompts")
    table = read_table(stored_prompts, PROMPTS)
    prompts = table["prompt"].to_list()
    template = load_template(stored_prompts.manifest.settings["labeller"]["template"], job.locations)
    recipe = job.recipe
    writer = Writer(
        recipe.writer, recipe.extract, job.locations, job.execution, job.store.replies, template.fixed_prefix
    )

    by_prompt: dict[str, Writing] = {}
    with job.progress(len(set(prompts)), "replies") as advance, closing(writer.write_as_completed(prompts)) as written:
        for prompt, writing in written:
            by_prompt[prompt] = writing
            advance(1)
            job.checkpoints.stop_if_asked()

    writings = pl.DataFrame([by_prompt[prompt] for prompt in prompts], schema=Writing._fields, orient="row")
    write_table(job.output / WRITINGS, table.select("episode", "step").hstack(writings))
    return {
        "writings": len(prompts),
        "replies": len(by_prompt),
        "tokens": sum(writing.tokens for writing in by_prompt.values()),
        "distinct_texts": writings["text"].n_unique(),
    }
