---
- name: Leave the site's own Slurm alone
  ansible.builtin.debug:
    msg: "{{ mpi_head }} has a Slurm that clusterproof did not install. It stays as it is, and `run` submits through it."
  when: slurm_enabled | bool and not mpi_cluster.slurm
  run_once: true

- name: Set up Slurm
  ansible.builtin.include_tasks:
    file: install.yml
    apply: {tags: slurm}
  when: mpi_cluster.slurm is truthy
