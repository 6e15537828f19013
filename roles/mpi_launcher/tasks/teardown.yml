---
- name: Clear the MPI user's environment
  ansible.builtin.blockinfile:
    path: "{{ mpi_node.survey.home }}/{{ item }}"
    marker: "{{ mpi_marker }}"
    state: absent
  loop: "{{ mpi_node.survey.profiles }}"
  when: mpi_node.survey.user is truthy
