---
argument_specs:
  main:
    short_description: Install munge and Slurm, with the controller on the head and every member a node
    options:
      slurm_enabled:
        type: bool
        description: Install Slurm. Turning this off again leaves it running; teardown.yml removes it.
      slurm_partition:
        type: str
        description: The name of the one partition.
      slurm_settings:
        type: dict
        description: Keys of slurm.conf to add or replace, such as KillWait.
