---
mpi_launcher_pin_interface: "{{ not mpi_runtime_mpi_prefix | default('') }}"
mpi_launcher_environment: {}
