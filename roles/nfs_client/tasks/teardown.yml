---
- name: Stop mounting the share
  when: mpi_node.survey.has_fstab_line
  block:
    - name: Unmount the share
      ansible.builtin.command:
        argv: >-
          {{ ['timeout', '60', 'umount'] + ([] if mpi_node.survey.share_state == 'ok' else ['--lazy', '--force'])
             + [mpi_share] }}
      changed_when: true
      when: mpi_node.survey.mount is truthy

    - name: Remove the share from /etc/fstab
      ansible.builtin.blockinfile:
        path: /etc/fstab
        marker: "{{ mpi_marker }}"
        state: absent
        backup: true
