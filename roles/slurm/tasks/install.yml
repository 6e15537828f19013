---
- name: Make Slurm's folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: "0755"
  loop: [/etc/clusterproof/slurm, /etc/systemd/system/slurmd.service.d]

# Before they are installed, so that a run that is cut short does not leave them looking like the site's.
- name: Note the packages that teardown may remove
  ansible.builtin.copy:
    content: "{{ slurm_ours | join(' ') }}\n"
    dest: /etc/clusterproof/slurm/packages
    mode: "0644"
  vars:
    slurm_ours: "{{ (slurm_here.packages + slurm_packages | difference(mpi_node.survey.packages)) | unique | sort }}"

- name: Install munge and Slurm
  ansible.builtin.include_role:
    name: mpi
    tasks_from: packages
    apply: {tags: slurm}
  vars:
    mpi_packages: "{{ slurm_packages }}"

- name: Configure Slurm
  ansible.builtin.include_tasks:
    file: configure.yml
    apply: {tags: slurm}
  when: not ansible_check_mode or slurm_packages is subset(mpi_node.survey.packages)
