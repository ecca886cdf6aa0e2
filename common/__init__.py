"""What federated and decentralized learning share: everything but who talks to whom."""

from common.compute.process import environment, importing

# Idle OpenMP threads spin for milliseconds by default, on the cores that the training threads
# need next. The limit is read when torch loads.
with environment(GOMP_SPINCOUNT="10000"), importing():
    import torch  # noqa: F401
