---
- name: Stop if a host would be harmed
  ansible.builtin.fail:
    msg: "{{ mpi_cluster.obstacles.share | join('\n') }}"
  when: mpi_cluster.obstacles.share | length > 0
  run_once: true

- name: Set up an NFS client
  when: not mpi_share_exists | bool and inventory_hostname != mpi_cluster.nfs_server
  vars:
    nfs_client_dead: "{{ mpi_node.survey.share_state in ['stale', 'dead'] }}"
    nfs_client_wanted: "{{ mpi_cluster.nfs_source }} {{ mpi_share }} nfs {{ nfs_client_options }}"
    nfs_client_differs: "{{ mpi_node.survey.mounted_as != nfs_client_wanted }}"
    nfs_client_outdated: >-
      {{ mpi_node.survey.mount is truthy and (nfs_client_dead or nfs_client_differs or nfs_client_remount | bool) }}
    nfs_client_server_is_up: >-
      {{ not mpi_cluster.nfs_server or mpi_cluster.nfs_server in ansible_play_hosts + mpi_cluster.outside }}
    nfs_client_mounts: "{{ nfs_client_server_is_up and (nfs_client_outdated or not mpi_node.survey.mount) }}"
  block:
    - name: Install the client
      ansible.builtin.include_role:
        name: mpi
        tasks_from: packages
        apply: {tags: share}
      vars:
        mpi_packages: [nfs-common]

    # Root owns it, so while the share is away a job fails instead of filling the local disk.
    - name: Make the mount point
      ansible.builtin.file:
        path: "{{ mpi_share }}"
        state: directory
        mode: "0755"
      when: mpi_node.survey.share_state == 'absent' and not mpi_node.survey.mount

    # With bg, systemd goes on booting and keeps trying until the server is there.
    - name: Mount the share at boot
      ansible.builtin.blockinfile:
        path: /etc/fstab
        marker: "{{ mpi_marker }}"
        block: "{{ nfs_client_wanted }},bg,nofail,_netdev 0 0"
        backup: true

    - name: Would mount, or unmount and mount again, {{ mpi_share }}
      ansible.builtin.debug:
        msg: "{{ nfs_client_wanted }}"
      changed_when: true
      when: ansible_check_mode and nfs_client_mounts

    - name: Let go of an outdated mount
      ansible.builtin.command:
        argv: "{{ ['timeout', '60', 'umount'] + (['--lazy', '--force'] if nfs_client_dead else []) + [mpi_share] }}"
      changed_when: true
      when: nfs_client_server_is_up and nfs_client_outdated

    - name: Mount the share now
      ansible.builtin.command:
        argv: [timeout, "120", mount, -t, nfs, -o, "{{ nfs_client_options }},retry=1",
               "{{ mpi_cluster.nfs_source }}", "{{ mpi_share }}"]
      changed_when: true
      when: nfs_client_mounts

    # Written last, so that a run which stops short of mounting is not taken for done by the next.
    - name: Record how the share is mounted
      ansible.builtin.copy:
        content: "{{ nfs_client_wanted }}\n"
        dest: /etc/clusterproof/mounted
        mode: "0644"
      when: nfs_client_server_is_up and nfs_client_differs
