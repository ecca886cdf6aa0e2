# The root of every entry point's configuration. Later layers win:
#   the defaults < this list < --config-name FILE < +experiment=NAME < key=value
# The defaults stand once, in common/config.py and the components' signatures: see `--cfg job`.
defaults:
  # A group for each key that names a choice: dataset, model, topology, aggregator, attack and
  # so on. It is made from common/config.py: see `--info defaults-tree`.
  - benchmark_groups
  - _self_
  - override hydra/output: null  # hydra.run.dir and hydra.sweep.dir follow `out` unless set
  - override hydra/help: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null  # each run stores its own config.yaml
  job:
    name: fldl-bench
    chdir: false
