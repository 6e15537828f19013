---
mpi_settings:
  head: "{{ mpi_head }}"
  user: "{{ mpi_user }}"
  uid: "{{ mpi_uid | int }}"
  prefix: "{{ mpi_prefix }}"
  share: "{{ mpi_share }}"
  share_exists: "{{ mpi_share_exists | bool }}"
  nfs_server: "{{ mpi_nfs_server }}"
  nfs_export: "{{ mpi_nfs_export }}"
mpi_survey_command:
  argv: [python3, "-", "{{ mpi_settings | to_json }}"]
  stdin: "{{ lookup('ansible.builtin.file', role_path ~ '/files/survey.py') }}"
# This host's entry in the plan.
mpi_node: "{{ mpi_cluster.members[inventory_hostname] }}"
# The hosts on which this host writes what depends on membership. The first also writes for those outside --limit.
mpi_updates: "{{ [inventory_hostname] + (mpi_cluster.peers if inventory_hostname == ansible_play_hosts[0] else []) }}"
mpi_marker: "# {mark} clusterproof"
