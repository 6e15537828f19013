---
- name: Audit the Python environment
  ansible.builtin.command:
    argv: [python3, "-", "{{ mpi_runtime_wanted | to_json }}"]
    stdin: "{{ lookup('ansible.builtin.file', 'audit.py') }}"
  register: mpi_runtime_audit
  changed_when: false
  check_mode: false

- name: Build the Python environment
  ansible.builtin.include_tasks:
    file: build.yml
    apply: {tags: runtime}
  vars:
    mpi_runtime_found: "{{ mpi_runtime_audit.stdout | from_json }}"
  when: not mpi_runtime_found.current
