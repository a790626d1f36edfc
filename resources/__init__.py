"""Resources are the outside world: the artifact store, the home, models, the cluster, and the trackers."""

from resources.runtime.xla_flags import settle_jax_variables

# Any import can start JAX, a user's too, so this can't wait for a call.
settle_jax_variables()
