---
- name: Remove the members from /etc/hosts
  ansible.builtin.blockinfile:
    path: /etc/hosts
    marker: "{{ mpi_marker }}"
    state: absent
    backup: true
    unsafe_writes: true

- name: Restore the loopback lines
  ansible.builtin.replace:
    path: /etc/hosts
    regexp: "^#clusterproof# "
    unsafe_writes: true

- name: Give /etc/hosts back to cloud-init
  ansible.builtin.file:
    path: /etc/cloud/cloud.cfg.d/99-clusterproof.cfg
    state: absent
  when: mpi_node.survey.cloud_init
