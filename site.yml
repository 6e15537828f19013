---
- name: Build an MPI cluster
  ansible.builtin.import_playbook: playbooks/site.yml
