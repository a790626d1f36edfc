"""The outside world: the artifact store and its formats, the home, models, the cluster, and the trackers."""

import os

# JAX would take three quarters of a GPU that it shares with torch. Any import can start it, a user's too, so this
# can't wait for a call.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
