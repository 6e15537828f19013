---
- name: Survey the hosts
  ansible.builtin.import_tasks: survey.yml

- name: Stop before any change if the cluster cannot be built safely
  ansible.builtin.fail:
    msg: "{{ (['Nothing was changed.'] + mpi_cluster.problems) | join('\n') }}"
  when: mpi_cluster.problems | length > 0
  run_once: true

- name: Make the settings folder
  ansible.builtin.file:
    path: /etc/clusterproof
    state: directory
    mode: "0755"
  when: not mpi_node.survey.has_settings and ansible_run_tags | list != ['hosts']
