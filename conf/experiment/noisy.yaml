# @package _global_
# The noisy attack by strength, under the mean. In DL, on the complete graph.
dataset: mnist
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      attack: none,noisy
      epsilon: 0.0,0.01,0.05,0.1
      seed: range(3)
