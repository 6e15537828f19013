---
- name: Stop exporting the share
  when: mpi_node.survey.has_exports
  block:
    - name: Remove the exports file
      ansible.builtin.file:
        path: /etc/exports.d/clusterproof.exports
        state: absent

    - name: Make the kernel's exports match
      ansible.builtin.command: exportfs -ra
      changed_when: true
