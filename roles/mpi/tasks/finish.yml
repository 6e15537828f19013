---
# A member that is down at a later run keeps its name, key and export through this record.
- name: Remember the members
  ansible.builtin.copy:
    content: "{{ mpi_record | to_nice_json }}\n"
    dest: /etc/clusterproof/members.json
    mode: "0644"
  vars:
    mpi_record: "{{ mpi_cluster | mpi_record(hostvars) }}"
  delegate_to: "{{ item }}"
  loop: "{{ mpi_updates }}"
  when: mpi_cluster.whole_run and mpi_cluster.members[item].survey.remembered != mpi_record

- name: Name the hosts that were left out
  ansible.builtin.debug:
    msg: >-
      Left out of this run and of the machinefile: {{ mpi_left_out | join(', ') }}.
      Run again to bring them in, or remove them from the inventory.
  vars:
    mpi_left_out: "{{ groups['mpi'] | reject('in', ansible_play_hosts + mpi_cluster.outside) }}"
  when: mpi_left_out | length > 0
  run_once: true
