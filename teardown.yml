---
- name: Undo site.yml
  ansible.builtin.import_playbook: playbooks/teardown.yml
