---
mpi_settings:
  head: "{{ mpi_head }}"
  user: "{{ mpi_user }}"
  uid: "{{ mpi_uid | int }}"
  account_comment: "{{ mpi_account_comment }}"
  prefix: "{{ mpi_prefix }}"
  share: "{{ mpi_share }}"
  share_exists: "{{ mpi_share_exists | bool }}"
  nfs_server: "{{ mpi_nfs_server }}"
  nfs_export: "{{ mpi_nfs_export }}"
  own_mpi: "{{ mpi_runtime_mpi_prefix | default('', true) }}"
  teardown: "{{ mpi_tearing_down | default(false) }}"
mpi_survey_command:
  argv: [python3, "-", "{{ mpi_settings | to_json }}"]
  stdin: "{{ lookup('ansible.builtin.file', role_path ~ '/files/survey.py') }}"
# This host's entry in the plan.
mpi_node: "{{ mpi_cluster.members[inventory_hostname] }}"
# The hosts on which this host writes what depends on membership. The first also writes for those outside --limit.
mpi_updates: "{{ [inventory_hostname] + (mpi_cluster.peers if inventory_hostname == ansible_play_hosts[0] else []) }}"
# By this comment, teardown knows the account as one that it may remove.
mpi_account_comment: MPI user made by clusterproof
mpi_marker: "# {mark} clusterproof"
