---
- name: Forget the members
  ansible.builtin.file:
    path: /etc/clusterproof
    state: absent
