---
# One round trip stands in for fact gathering and a dozen stat tasks, and cannot hang on a dead mount.
- name: Survey each host
  ansible.builtin.command:
    argv: "{{ mpi_survey_command.argv }}"
    stdin: "{{ mpi_survey_command.stdin }}"
  register: mpi_survey
  changed_when: false
  check_mode: false

- name: Survey the members outside --limit
  ansible.builtin.command:
    argv: "{{ mpi_survey_command.argv }}"
    stdin: "{{ mpi_survey_command.stdin }}"
  register: mpi_peer_surveys
  changed_when: false
  failed_when: false
  check_mode: false
  ignore_unreachable: true
  delegate_to: "{{ item }}"
  loop: "{{ groups['mpi'] | reject('in', ansible_play_hosts_all) }}"
  run_once: true

- name: Plan the cluster
  ansible.builtin.set_fact:
    mpi_cluster: >-
      {{ groups['mpi'] | mpi_plan(hostvars, mpi_peer_surveys.results | default([]), mpi_settings,
                                  ansible_run_tags, mpi_update_peers | bool) }}
  run_once: true

- name: Stop before any change if a host would be harmed
  ansible.builtin.fail:
    msg: "{{ (['Nothing was changed.'] + mpi_cluster.problems) | join('\n') }}"
  when: mpi_cluster.problems | length > 0
  run_once: true
