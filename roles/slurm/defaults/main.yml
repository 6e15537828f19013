---
slurm_enabled: false
slurm_partition: main
slurm_settings: {}
