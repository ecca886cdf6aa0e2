# @package _global_
# Sandtrap against SCClip. The attack has no FL form, so fl.main runs only the controls.
dataset: mnist
aggregator: scclip
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      topology: torus,dumbbell
      aggregator.tau: 1.0,ideal
      attack: none,sandtrap
      seed: range(3)
