---
- name: Create the MPI user
  when: not mpi_node.survey.user
  block:
    - name: Create the group
      ansible.builtin.group:
        name: "{{ mpi_user }}"
        gid: "{{ mpi_uid }}"

    - name: Create the account
      ansible.builtin.user:
        name: "{{ mpi_user }}"
        uid: "{{ mpi_uid }}"
        group: "{{ omit if ansible_check_mode else mpi_user }}"
        comment: "{{ mpi_account_comment }}"
        shell: /bin/bash
        password: "*"  # no password, yet not locked, which sshd would refuse without PAM

# Each host has a key of its own. No private key travels, and a host that is removed keeps none that works.
- name: Make this host's cluster key
  ansible.builtin.user:
    name: "{{ mpi_user }}"
    generate_ssh_key: true
    ssh_key_type: ed25519
    ssh_key_file: .ssh/id_clusterproof
    ssh_key_comment: clusterproof
  register: mpi_account_key
  when: not mpi_node.survey.user_key and (mpi_node.survey.user is truthy or not ansible_check_mode)

- name: Close the folders that sshd refuses when others can write to them
  ansible.builtin.file:
    path: "{{ item }}"
    mode: go-w
  loop: "{{ mpi_node.survey.open_folders }}"

- name: Gather the members' public keys
  ansible.builtin.set_fact:
    mpi_account_keys: "{{ mpi_cluster | mpi_user_keys(hostvars) }}"
  run_once: true

- name: Let members log in to each other, with host keys checked
  ansible.builtin.blockinfile:
    path: "{{ mpi_cluster.members[item.0].survey.home }}/.ssh/{{ item.1 }}"
    marker: "{{ mpi_marker }}"
    block: "{{ lookup('ansible.builtin.template', item.1 ~ '.j2') }}"
    insertbefore: BOF
    create: true
    owner: "{{ mpi_uid }}"
    mode: "0600"
    backup: true
  delegate_to: "{{ item.0 }}"
  loop: "{{ mpi_updates | product(mpi_account_files) }}"
