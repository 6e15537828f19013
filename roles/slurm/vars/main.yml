---
slurm_packages: "{{ ['munge', 'slurmd', 'slurm-client'] + (['slurmctld'] if inventory_hostname == mpi_head else []) }}"
slurm_here: "{{ mpi_node.survey.slurm }}"
# Of the hosts outside --limit, those that have Slurm get the new slurm.conf too.
slurm_updates: >-
  {%- set hosts = [] -%}
  {%- for host in mpi_updates if host == inventory_hostname or mpi_cluster.members[host].survey.slurm.owner == 'us' -%}
  {%-   set _ = hosts.append(host) -%}
  {%- endfor -%}
  {{ hosts }}
slurm_start_script: "{{ lookup('ansible.builtin.file', 'start-daemons') }}"
