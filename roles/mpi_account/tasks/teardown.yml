---
- name: Take away the members' logins
  ansible.builtin.blockinfile:
    path: "{{ mpi_node.survey.home }}/.ssh/{{ item }}"
    marker: "{{ mpi_marker }}"
    state: absent
  loop: "{{ mpi_account_files }}"
  when: mpi_node.survey.user_key is truthy

- name: Remove this host's cluster key
  ansible.builtin.file:
    path: "{{ mpi_node.survey.home }}/.ssh/{{ item }}"
    state: absent
  loop: [id_clusterproof, id_clusterproof.pub]

- name: Remove the account if site.yml made it, and keep its home
  ansible.builtin.user:
    name: "{{ mpi_user }}"
    state: absent
  when: mpi_node.survey.user is truthy and mpi_node.survey.user.comment == mpi_account_comment
