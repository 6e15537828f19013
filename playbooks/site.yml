---
- name: Build an MPI cluster
  hosts: mpi
  become: true
  gather_facts: false
  vars:
    ansible_pipelining: true
  roles:
    - {role: nvidia_driver, tags: driver}
    - {role: mpi_names, tags: hosts}
    - {role: mpi_account, tags: account}
    - {role: mpi_firewall, tags: firewall}
    - {role: nfs_server, tags: share}
    - {role: nfs_client, tags: share}
    - {role: mpi_runtime, tags: runtime}
    - {role: mpi_launcher, tags: launcher}
    - {role: slurm, tags: slurm}
