---
- name: Set up the firewall
  ansible.builtin.include_tasks:
    file: "{{ 'enable.yml' if mpi_firewall_enabled | bool else 'teardown.yml' }}"
    apply: {tags: firewall}
  when: mpi_firewall_enabled | bool or mpi_node.survey.has_firewall
