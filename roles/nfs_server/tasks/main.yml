---
- name: Stop if a host would be harmed
  ansible.builtin.fail:
    msg: "{{ mpi_cluster.obstacles.share | join('\n') }}"
  when: mpi_cluster.obstacles.share | length > 0
  run_once: true

- name: Set up the NFS server
  when: inventory_hostname == mpi_cluster.nfs_server
  block:
    - name: Install the server
      ansible.builtin.include_role:
        name: mpi
        tasks_from: packages
        apply: {tags: share}
      vars:
        mpi_packages: [nfs-kernel-server]

    # A folder that already holds someone's files keeps its owner and mode.
    - name: Give the share to the MPI user
      ansible.builtin.file:
        path: "{{ mpi_share }}"
        state: directory
        owner: "{{ mpi_uid }}"
        group: "{{ mpi_accounts[mpi_user].user.gid | default(mpi_uid) }}"
        mode: u=rwx,go+rx
      when: not mpi_node.survey.share_holds_files

    - name: Run the server, now and at boot
      ansible.builtin.systemd_service:
        name: nfs-server
        state: started
        enabled: true
      when: not ansible_check_mode or 'nfs-kernel-server' in mpi_node.survey.packages

- name: Export the share
  when: mpi_cluster.nfs_server in mpi_updates
  delegate_to: "{{ mpi_cluster.nfs_server or inventory_hostname }}"
  vars:
    nfs_server_clients: "{{ mpi_cluster.members.values() | map(attribute='address') | sort }}"
  block:
    # The fixed fsid keeps clients' handles valid when the disk's device number changes.
    - name: List the members in /etc/exports.d
      ansible.builtin.blockinfile:
        path: /etc/exports.d/clusterproof.exports
        marker: "{{ mpi_marker }}"
        block: |
          {% for client in nfs_server_clients %}
          {{ mpi_share }} {{ client }}({{ nfs_server_options }},fsid={{ mpi_share | to_uuid }})
          {% endfor %}
        create: true
        mode: "0644"
        backup: true
      register: nfs_server_exports

    - name: Make the kernel's exports match
      when: >-
        nfs_server_exports is changed or nfs_client_remount | default(false) | bool
        or mpi_cluster.members[mpi_cluster.nfs_server].survey.exported != nfs_server_clients
      block:
        - name: Would reload the exports
          ansible.builtin.debug:
            msg: exportfs -ra
          changed_when: true
          when: ansible_check_mode

        - name: Reload the exports
          ansible.builtin.command: exportfs -ra
          changed_when: true
