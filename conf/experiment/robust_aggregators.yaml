# @package _global_
# The noisy attack against robust aggregators.
dataset: mnist
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      aggregator: scclip,trimmed_mean
      attack: none,noisy
      seed: range(3)
