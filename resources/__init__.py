"""Resources are the outside world: the artifact store, the home, models, the cluster, and the trackers.

An *artifact* is the folder of files that one step of the pipeline has built. The *home* is the folder that holds the
store of artifacts, with Dagster's and MLflow's records.
"""

from resources.runtime.xla_flags import settle_jax_variables

# Any import can start JAX, a user's too, so this can't wait for a call.
settle_jax_variables()
