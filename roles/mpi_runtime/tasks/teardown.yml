---
- name: Remove the Python environment
  ansible.builtin.file:
    path: "{{ mpi_prefix }}"
    state: absent
  when: mpi_node.survey.prefix_is_ours
